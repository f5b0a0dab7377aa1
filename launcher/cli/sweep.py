"""What `check`, `submit` and `status` show of a sweep."""

import json as jsonlib
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import typer
from rich.text import Text

from launcher.cli.console import err, out, print_json, printable, warn
from launcher.sweeps import rounds
from launcher.sweeps.status import SweepStatus

if TYPE_CHECKING:
    from launcher.api.workflows.submit import DryRun
    from launcher.api.workflows.sweep import SweepPlan
    from launcher.sweeps.loading import LoadedSweep

_LONGEST_NOTE = 100


def check_sweep(sweep: "LoadedSweep", restart: bool, json: bool) -> None:
    from launcher.api.workflows import sweep as workflow  # `status` need not wait for it.

    plan = workflow.check(sweep, restart)
    if json:
        print_json(workflow.public(plan))
    else:
        _show_plan(plan, brief=False, json=False)


def submit_sweep(
    sweep: "LoadedSweep", wait: bool, dry_run: bool, restart: bool, json: bool
) -> "DryRun":
    """Unless it is a dry run, this ends the command."""
    from launcher.api.sweep import follow
    from launcher.api.workflows import sweep as workflow
    from launcher.cli.reporter import CommandReporter

    reporter, path = CommandReporter(json), shlex.quote(str(sweep.folder.path))
    planned = partial(_show_plan, brief=True, json=json)
    now = workflow.submit(sweep, reporter, planned, restart=restart, dry_run=dry_run)
    if not isinstance(now, SweepStatus):
        return now
    if now.active and (wait or not sweep.on_slurm) and not dry_run:
        try:
            now = follow(sweep.folder, reporter)
        except KeyboardInterrupt:
            err.print(f"The sweep goes on. To end it: python -m launcher cancel {path}")
            raise typer.Exit(1) from None
    elif now.active:
        err.print(f"Follow it with: python -m launcher status {path}")
    conclude(now, json)


def _show_plan(plan: "SweepPlan", brief: bool, json: bool) -> None:
    from launcher.cli import check

    if not json:
        record, first = plan.report.record, plan.report.reports[0]
        if not brief:
            out.print(f"The first trial, {record.trials[0].name}:", style="bold")
            check.show(first.model_copy(update={"warnings": []}), brief)
            out.print()
        for label, text in _plan_lines(plan):
            out.print(Text.assemble((f"{label:<10}", "bold"), text))
        rows = [("trial", "steps", "rungs at" * bool(record.rungs), "trainable")]
        for trial, own in zip(record.trials, plan.report.reports, strict=True):
            rungs = ", ".join(map(str, trial.rungs))
            rows.append((trial.name, f"{trial.steps:,}", rungs, f"{own.plan.size.trainable:,}"))
        _table(rows)
        out.print()
    for warning in plan.warnings:
        warn(warning)


def _plan_lines(plan: "SweepPlan") -> Iterator[tuple[str, str]]:
    report, record = plan.report, plan.report.record
    count = f"{len(record.trials)} trial{'s' * (len(record.trials) > 1)}"
    yield "Sweep", f"{count} over {printable(', '.join(record.keys))}"
    if record.metric:
        best = "highest" if record.higher_is_better else "lowest"
        seeds = any(trial.setting != trial.name for trial in record.trials)
        yield "Winner", f"the {best} eval_{record.metric}" + ", as a mean over the seeds" * seeds
    if record.rungs:
        sizes = ", then ".join(map(str, rounds.sizes(record)))
        steps = f"about {report.steps:,} of the full grid's {report.full_steps:,} steps"
        yield "Halving", f"trials in each round: {sizes}; {steps}"
    if plan.layout:
        yield "Jobs", plan.layout.summary


def show(now: SweepStatus, json: bool = False) -> None:
    if json:
        print_json(now.model_dump(mode="json"))
        return
    seeded = any(len(setting.trials) > 1 for setting in now.settings)
    rows = [("trial", "state", "step", now.metric or "", "mean ± sd" * seeded, "note")]
    trials = {trial.name: trial for trial in now.trials}
    for setting in now.settings:
        mean = f"{setting.mean:.4f} ± {setting.spread:.4f}" if setting.spread is not None else ""
        for trial in map(trials.__getitem__, setting.trials):
            note = "best" if trial.run == now.best else (trial.reason or "").partition("\n")[0]
            note = printable(re.sub(r"^rank \d+ on \S+: ", "", note))
            note = note if len(note) <= _LONGEST_NOTE else f"{note[: _LONGEST_NOTE - 3]}..."
            score = "" if trial.score is None else f"{trial.score:.4f}"
            rows.append((trial.name, trial.state, f"{trial.step}/{trial.steps}", score, mean, note))
            mean = ""
    _table(rows)
    best = next((trial for trial in now.trials if trial.run == now.best), None)
    lines = {
        "sweep": now.run,
        "state": now.state + (f" ({now.reason})" if now.reason else ""),
        "best": best and " ".join(_override(*pair) for pair in best.settings.items()),
        "adapter": now.adapter,
        "model": now.model,
        "merged": now.merged,
        "exported": "; ".join(f"{one.path}: {one.headline()}" for one in now.exports),
        "error": now.error,
        "next": now.advice,
        "log": now.log if now.error else None,
    }
    out.print()
    for name, text in lines.items():
        if text:
            out.print(f"{name:<11}{text}", style="red" if name == "error" else None)
    for warning in now.warnings:
        warn(warning)


def conclude(now: SweepStatus, json: bool) -> NoReturn:
    """Show the sweep, and exit with its result. One that goes on elsewhere is no failure."""
    show(now, json)
    if now.error and (json or not out.is_terminal):
        err.print(f"error: {now.error}", style="red")
    raise typer.Exit(1 if now.state in ("failed", "stopped") else 0)


def _override(key: str, value: Any) -> str:
    text = value if isinstance(value, str) else jsonlib.dumps(value)
    return printable(shlex.quote(f"{key}={text}"))


def _table(rows: Sequence[Sequence[str]]) -> None:
    """Columns without a heading are left out."""
    columns = [column for column in zip(*rows, strict=True) if column[0]]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        out.print("  ".join(map(str.ljust, row, widths)).rstrip())
