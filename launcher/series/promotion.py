"""Changing the current model: forwards through the gate, or back."""

import os
import subprocess

from launcher import shell
from launcher.config.series import Command
from launcher.errors import InputError, RunError
from launcher.evaluation.results import OF_STAGE, Evaluation
from launcher.runs.folder import RunFolder
from launcher.series import gate, pruning, results
from launcher.series.folder import Check, Entry, Series
from launcher.series.usage import gpu_hours

HOOK_SECONDS = 1800


def promote(run: RunFolder) -> None:
    """The promote stage. Wherever it is killed, running it again finishes the work."""
    series, evaluation = Series.of(run), run.read(OF_STAGE, Evaluation)
    if not (series and evaluation and run.record("evaluate").state == "completed"):
        raise RunError("the run has not been evaluated, so it cannot be promoted")
    settings = run.config().retrain
    verdict = gate.judge(settings.gate, evaluation)
    with series.editing() as history:
        entry = history[run.path.name]
        if entry.outcome is None:
            if series.current() not in (entry.against, entry.name):
                text = "the current model was rolled back while this run was under way"
                verdict.checks.append(Check(passed=False, text=text))
            if verdict.passed:
                results.require_whole(run)
                series.switch(entry.name)
            entry.outcome = "promoted" if verdict.passed else "rejected"
            entry.verdict, entry.gpu_hours = verdict, gpu_hours(run)
    print(f"{entry.outcome}: {entry.verdict}", flush=True)
    if series.current() == entry.name:
        run_hook(series, settings.on_promote, "promoted")
    pruning.prune(series, settings.keep)


def roll_back(series: Series) -> tuple[Entry, Entry]:
    """The run that was current, and the one that is now."""
    with series.editing() as history:
        left = next((entry for entry in history.runs if entry.name == series.current()), None)
        if left is None:
            raise InputError(f"{series.path} has no current model to roll back.")
        if left.against is None:
            raise InputError(f"{left.name} is the first model of {series.path}: none came before.")
        if history[left.against].pruned:
            raise InputError(f"{left.against}, the model before, was pruned (retrain.keep).")
        results.require_whole(series.run(left.against))
        left.outcome = "rolled back"
    # Written down first, so that a promote stage which is run again does not switch back.
    with series.editing() as history:
        series.switch(left.against)
    return left, history[left.against]


def run_hook(series: Series, hook: Command | None, event: str) -> None:
    if not hook:
        return
    variables = {
        "LAUNCHER_EVENT": event,
        "LAUNCHER_CURRENT": str(series.link),
        "LAUNCHER_RUN": str(series.link.resolve()),
    }
    run = series.run(str(series.current()))
    # Into a file: a server that the hook starts would keep a pipe open for ever.
    with (log := run.stage_log("promote")).open("a") as output:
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
            f"retrain.on_promote {problem}. {series.link} points to {run.path.name}, but the "
            f"server may not have loaded it. See {log}."
        )
