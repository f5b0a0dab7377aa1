"""Putting a series in order again, once its link, its history or its served model is gone."""

import os
from pathlib import Path

from launcher.series import results
from launcher.series.folder import Series
from launcher.series.history import Failure, History, Notice, RunEntry


def restore_link(series: Series) -> None:
    """To the newest promoted run, if it was deleted. Whether that is whole is not asked."""
    if os.path.lexists(series.link) or not _has_served(series.history()):
        return
    with series.editing() as history:
        if not os.path.lexists(series.link):
            promoted = (one.name for one in reversed(history.runs) if one.outcome == "promoted")
            name = _serve(series, history, next(promoted, None))
            text = f"`current` was deleted, and points to {name} again"
            history.notices.append(Notice(event="repaired", text=text))


def mend(series: Series) -> None:
    if not series.exists():
        return
    series.keep_history_safe()
    restore_link(series)
    if not (served := series.history().get(series.current())):
        return
    if not (problem := results.served_damage(series.run(served.name))):
        _note_deleted_merge(series, served)
        return
    with series.editing() as history:
        if series.current() != served.name:
            return
        lost = history[served.name]
        lost.outcome = lost.notified = "lost"
        promoted = (one for one in reversed(history.runs) if one.outcome == "promoted")
        whole = (one.name for one in promoted if _is_whole(series, one))
        name = _serve(series, history, next(whole, None))
        run = series.run(lost.name)
        if not (lost is history.runs[-1] and run.exists() and run.saved_step()):
            history.owed = f"the model of {lost.name} was lost"
        text = f"{lost.name} was being served, but {problem}. `current` now points to {name}"
        history.notices.append(Notice(event="failed", text=text))
        history.hook_owed = series.link.exists()


def follow_base(series: Series, base: Path) -> None:
    """Note where the config finds the base today, and serve it from there if it was moved."""
    if series.exists() and (series.has_lost_base or series.history().base != base):
        with series.editing() as history:
            history.base = base
            if series.has_lost_base:
                series.switch_to_base(base)
                text = f"the base that it serves was gone, and `current` points to {base} now"
                history.notices.append(Notice(event="repaired", text=text))


def _has_served(history: History) -> bool:
    return any(entry.outcome in ("promoted", "rolled back", "lost") for entry in history.runs)


def _is_whole(series: Series, entry: RunEntry) -> bool:
    return not (entry.pruned or results.served_damage(series.run(entry.name)))


def _serve(series: Series, history: History, name: str | None) -> str:
    if name:
        series.switch(name)
        return name
    plan = next(filter(None, (run.stored_plan() for run in series.newest_first())), None)
    known = (history.base, plan.model.path if plan else None)
    if base := next((path for path in known if path and path.is_dir()), None):
        series.switch_to_base(base)
        return "the base"
    series.link.unlink(missing_ok=True)
    return "nothing"


def _note_deleted_merge(series: Series, served: RunEntry) -> None:
    """Whoever serves the adapter may have deleted it on purpose, so people are only notified."""
    run = series.run(served.name)
    text = "is served, but its merged/ was deleted. `retrain --force` makes a new model"
    is_gone = run.record("merge").state == "completed" and not run.merged.exists()
    if is_gone and not any(failure.text == text for failure in served.failures):
        with series.editing() as history:
            history[served.name].failures.append(Failure(submission=0, text=text))
