"""`launcher.Sweep`. Like `Run`, it is light enough for the user's own process."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path

from launcher.api.reporting import Activity, PlainReporter, Reporter
from launcher.api.run import Run
from launcher.cluster import slurm
from launcher.errors import InputError, RunError, as_run_errors
from launcher.runs.sweep import SweepFolder
from launcher.sweeps.slurm import control
from launcher.sweeps.status import SweepStatus, sweep_status


class Sweep:
    """A sweep's folder, whoever submitted it. Each call reads what is true now."""

    @as_run_errors()
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = SweepFolder(Path(path).expanduser().absolute())
        if not self._folder.exists():
            raise InputError(f"{path} is not a sweep. Give the `output` of a config with `sweep:`.")

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def trials(self) -> list[Run]:
        """In the order of the grid. `status().trials` has their values, and the best first."""
        return [Run(run.path) for run in self._folder.runs()]

    @property
    def best(self) -> Run | None:
        """The winner, once there is one."""
        winner = self._folder.winner()
        return Run(winner.path) if winner else None

    @property
    def adapter(self) -> Path | None:
        """The winner's, like `merged` and `model`."""
        return best.adapter if (best := self.best) else None

    @property
    def merged(self) -> Path | None:
        return best.merged if (best := self.best) else None

    @property
    def model(self) -> Path | None:
        return best.model if (best := self.best) else None

    @as_run_errors()
    def status(self) -> SweepStatus:
        """The keys of `submit --json` as attributes, such as `state`, `best` and `trials`."""
        return sweep_status(self._folder)

    def wait(self, timeout: float | None = None, *, quiet: bool = False) -> SweepStatus:
        """Wait until the sweep has ended. Raises RunError if it failed or was stopped.

        After `timeout` seconds it raises TimeoutError. Neither that nor Ctrl-C stops the sweep.
        """
        reporter = PlainReporter(quiet)
        try:
            with as_run_errors():
                now = follow(self._folder, reporter, math.inf if timeout is None else timeout)
        except KeyboardInterrupt:
            reporter.say(f"The sweep goes on. To end it: launcher.{self!r}.cancel()")
            raise
        if now.active:
            raise TimeoutError(f"{self.path} is still {now.state} after {timeout} seconds.")
        require_no_failure(now)
        return now

    @as_run_errors()
    def cancel(self, *, force: bool = False) -> SweepStatus:
        """Stop all trials, which save a checkpoint first. Submitting it again continues it."""
        control.cancel(self.path, force)
        return self.status()

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sweep) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Sweep({os.fspath(self)!r})"


def follow(
    sweep: SweepFolder,
    reporter: Reporter,
    timeout: float = math.inf,
    meanwhile: Callable[[], object] = lambda: None,
) -> SweepStatus:
    """Slurm is asked when a trial's record has news, and otherwise ever less often."""
    deadline, seen, due, pauses = time.monotonic() + timeout, None, 0.0, slurm.pauses()
    with reporter.progress() as show:
        while True:
            if (news := _news(sweep)) != seen:
                seen, due, pauses = news, 0.0, slurm.pauses()
            if time.monotonic() >= due:
                now, due = sweep_status(sweep), time.monotonic() + next(pauses)
                states = sorted(trial.state for trial in now.trials)
                show(Activity(", ".join(f"{states.count(s)} {s}" for s in dict.fromkeys(states))))
            if not now.active or time.monotonic() >= deadline:
                return now
            meanwhile()
            time.sleep(max(min(1, deadline - time.monotonic()), 0))


def _news(sweep: SweepFolder) -> object:
    runs = (run for run in sweep.runs() if run.exists())
    states = [[run.record(stage).state for stage in run.submission().stages] for run in runs]
    return states, sweep.winner(), sweep.is_cancelled(), sweep.is_worked_on()


def require_no_failure(now: SweepStatus) -> None:
    """Raise where a command would exit with 1."""
    if now.state in ("failed", "stopped"):
        cause = f"{now.run} {now.state}: {now.error or now.reason}"
        raise RunError("\n".join(filter(None, [cause, now.advice])))
