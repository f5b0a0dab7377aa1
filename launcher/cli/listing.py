"""`status` of many runs: those below a folder, or a sweep's."""

from contextlib import suppress
from pathlib import Path

from launcher import manifest
from launcher.cli import columns
from launcher.cli.console import out, print_json, warn
from launcher.errors import InputError, explained
from launcher.experiments import table
from launcher.experiments.summary import RunSummary, summarize_all
from launcher.runs.folder import RunFolder
from launcher.runs.sweep import SweepFolder
from launcher.stages.status import Status
from launcher.stages.stored_jobs import JobSurvey
from launcher.sweeps.slurm import control

_HEADER = ["run", "state", "stage", "step", "loss", "eval_loss", "GPU-h", "note"]


def show_sweep(sweep: SweepFolder, json: bool) -> None:
    # These take a fifth of the program's start, and only a sweep needs them.
    from launcher.cli import sweep as sweep_output
    from launcher.sweeps.status import sweep_status

    with manifest.trusting_times():
        now = sweep_status(sweep)
    sweep_output.show(now, json)


def show(runs: list[RunFolder], folder: Path, json: bool) -> None:
    survey = JobSurvey(runs)
    sweeps = {run: sweep for run in runs if not json and (sweep := _sweep(run))}
    sweeps = {run: sweep for run, sweep in sweeps.items() if folder in sweep.path.parents}
    for sweep in set(sweeps.values()):
        with suppress(InputError, OSError):  # Its own row says what is wrong.
            control.include(survey, sweep.path)
    summaries = summarize_all(runs, survey)
    for one in summaries:
        if not one.status:
            warn(f"{one.run.path.relative_to(folder)} is left out: {one.note}")
    summaries = [one for one in summaries if one.status]
    if json:
        print_json([one.status.model_dump(mode="json") for one in summaries if one.status])
        return
    if not runs:
        out.print(f"There are no runs below {folder}.")
        return
    rows, shown = [], set()
    for one in summaries:
        if (own := sweeps.get(one.run)) and own not in shown:
            shown.add(own)
            trials = [other for other in summaries if sweeps.get(other.run) == own]
            rows.append([str(own.path.relative_to(folder)), *_sweep_row(own, trials, survey)])
        rows.append([str(one.run.path.relative_to(folder)), *_row(one, own)])
    columns.show(table.TextTable(_HEADER, rows))
    if gpu_hours := sum(one.gpu_hours for one in summaries):
        out.print(f"\n{table.total(len(summaries), gpu_hours)}")


def step(now: Status) -> str:
    return f"{now.step}/{now.steps}" if now.steps else str(now.step)


def _sweep(run: RunFolder) -> SweepFolder | None:
    """By the path that the run was found under, which may lead through a link."""
    sweep = SweepFolder(run.path.parent.parent)
    return sweep if run.path.parent == sweep.trials and sweep.exists() else None


def _row(one: RunSummary, sweep: SweepFolder | None) -> list[str]:
    now = one.status
    assert now
    served = one.run.path.with_name("current")
    notes = [
        "best" if sweep and sweep.winner() == one.run else None,
        "current" if served.is_symlink() and served.readlink() == Path(one.run.path.name) else None,
        f"kept step {now.result_step}" if (now.result_step or now.step) < now.step else None,
        one.note,
    ]
    figures = table.figure(now.loss), table.figure(now.eval_loss), table.hours(now.gpu_hours)
    return [now.state, now.stage, step(now), *figures, "; ".join(filter(None, notes))]


def _sweep_row(sweep: SweepFolder, trials: list[RunSummary], survey: JobSurvey) -> list[str]:
    from launcher.sweeps.status import sweep_status

    try:
        with manifest.trusting_times():
            now = sweep_status(sweep, survey)
    except (InputError, OSError) as error:
        why = error.problems[0] if isinstance(error, InputError) else explained(error)
        return ["", "sweep", "", "", "", "", why]
    best = next((one for one in trials if str(one.run.path) == now.best), None)
    loss = table.figure(best.metrics.get("eval_loss") if best else None)
    notes = [f"{len(now.trials)} trials", (now.error or now.reason or "").partition("\n")[0]]
    hours = table.hours(sum(one.gpu_hours for one in trials))
    return [now.state, "sweep", "", "", loss, hours, "; ".join(filter(None, notes))]
