"""Changing the current model: forwards through the gate, or back."""

import os
import subprocess

from launcher import shell
from launcher.artifacts import hub
from launcher.config.series import Command
from launcher.errors import InputError, RunError
from launcher.evaluation.results import OF_STAGE, Evaluation
from launcher.exporting import report as export_report
from launcher.runs import warnings
from launcher.runs.folder import RunFolder
from launcher.series import gate, pruning, recovery, results
from launcher.series.folder import Series
from launcher.series.history import Check, RunEntry
from launcher.series.usage import gpu_hours

HOOK_SECONDS = 1800


def promote(run: RunFolder) -> None:
    """The promote stage. Wherever it is killed, running it again finishes the work."""
    series, evaluation = Series.of(run), run.read(OF_STAGE, Evaluation)
    if not (series and evaluation and run.record("evaluate").state == "completed"):
        raise RunError("the run has not been evaluated, so it cannot be promoted")
    settings = run.config().retrain
    recovery.restore_link(series)
    with series.editing() as history:
        entry = history[run.path.name]
        if entry.outcome is None:
            verdict = gate.judge(settings.gate, evaluation, entry.excused)
            verdict.checks += _exports(run) if settings.gate.export else []
            if series.current() not in (entry.against, entry.name):
                text = "the current model was rolled back while this run was under way"
                verdict.checks.append(Check(passed=False, text=text))
            entry.outcome = (
                "rejected" if not verdict.passed else "held" if history.holding else "promoted"
            )
            if entry.outcome == "promoted":
                results.require_whole(run)
                series.switch(entry.name)
            entry.warnings = warnings.read(run)
            entry.verdict, entry.gpu_hours = verdict, gpu_hours(run)
    print(f"{entry.outcome}: {entry.verdict}", flush=True)
    if series.current() == entry.name:
        run_hook(series, settings.on_promote, "promoted")
    pruning.prune(series, settings.keep)


def _exports(run: RunFolder) -> list[Check]:
    """One that failed its check has failed its stage. This is about those that had none."""
    checks = []
    for name in (settings.name for settings in run.config().export):
        made = export_report.read(run.exports / name)
        passed = bool(made and made.is_served)
        said = made.headline() if made and passed else "its server is not installed to check it"
        checks.append(Check(passed=passed, text=f"the export {name}: {said}"))
    return checks


def roll_back(series: Series) -> tuple[RunEntry, RunEntry | None]:
    """The run that was current, and the one that is now, unless that is the base."""
    recovery.restore_link(series)
    with series.editing() as history:
        if not (left := history.get(series.current())):
            raise InputError(f"{series.path} has no current model to roll back.")
        back = history.get(left.against)
        if not left.against:
            base = series.run(left.name).plan().model.at(history.base)
            if hub.has_changed(base, key=f"The base of {left.name}"):
                raise InputError(f"{base.path} has changed since {left.name} was compared with it.")
        elif not back or back.pruned:
            raise InputError(f"{left.against}, the model before, was pruned (retrain.keep).")
        else:
            results.require_whole(series.run(back.name))
        left.outcome, left.hold_lifted = "rolled back", False
    # Written down first, so that a promote stage which is run again does not switch back.
    with series.editing():
        if back:
            series.switch(back.name)
        else:
            series.switch_to_base(base.path)
    return left, back


def run_hook(series: Series, hook: Command | None, event: str) -> None:
    if not hook:
        return
    variables = {
        "LAUNCHER_EVENT": event,
        "LAUNCHER_CURRENT": str(series.link),
        "LAUNCHER_RUN": str(series.link.resolve()),
    }
    name = series.current()
    log = series.run(name).stage_log("promote") if name else series.link / "promote.log"
    # Into a file: a server that the hook starts would keep a pipe open for ever.
    with log.open("a") as output:
        try:
            code = subprocess.run(
                shell.strictly(hook.run),
                cwd=hook.folder,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=HOOK_SECONDS,
            ).returncode
            problem = code and f"exited with {code}"
        except subprocess.TimeoutExpired:
            problem = f"did not end within {HOOK_SECONDS // 60} minutes"
    if problem:
        raise RunError(
            f"retrain.on_promote {problem}. {series.link} points to {name or 'the base'}, but the "
            f"server may not have loaded it. See {log}."
        )
