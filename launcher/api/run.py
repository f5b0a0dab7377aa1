"""`launcher.Run`. All that it does is light enough for the user's own process."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.api import progress
from launcher.api.reporting import PlainReporter
from launcher.errors import InputError, RunError, as_run_errors
from launcher.exporting import report
from launcher.runs import metrics
from launcher.runs.sweep import SweepFolder
from launcher.series.folder import run_at
from launcher.stages import cancelling
from launcher.stages.status import Status, status


class Run:
    """A run folder, whoever submitted it. The folder of a series stands for its newest run,
    and that of a sweep for its winner.

    It holds nothing but the path, so each call reads what is true now.
    """

    @as_run_errors()
    def __init__(self, path: str | os.PathLike[str]) -> None:
        folder = Path(path).expanduser()
        if (sweep := SweepFolder(folder.absolute())).exists():
            if not (winner := sweep.winner()):
                raise InputError(
                    f"{path} is a sweep that has no winner yet. Follow it with launcher.Sweep, or "
                    f"give one of the runs in {sweep.trials}."
                )
            folder = winner.path
        self._folder = run_at(folder)

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def adapter(self) -> Path | None:
        """The PEFT folder, once training has finished."""
        return self._if_written(self._folder.adapter)

    @property
    def merged(self) -> Path | None:
        """The base with the adapter merged in, once that is written."""
        return self._if_written(self._folder.merged)

    @property
    def model(self) -> Path | None:
        """In place of both, the result of a run that trains all weights."""
        is_full = self._folder.result == self._folder.model
        return self._if_written(self._folder.model) if is_full else None

    @property
    def exports(self) -> dict[str, Path]:
        """The folders in `export/` by their names, such as `gguf-q8_0`."""
        return {path.name: path for path in report.folders(self._folder)}

    @as_run_errors()
    def status(self) -> Status:
        """The keys of `status --json` as attributes, such as `state`, `step` and `error`."""
        return status(self._folder)

    @as_run_errors()
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl so far: one for each step, and one for each evaluation."""
        return metrics.read(self._folder.metrics)

    def wait(self, timeout: float | None = None, *, quiet: bool = False) -> Status:
        """Wait until all stages have ended. Raises RunError if the run failed or was stopped.

        After `timeout` seconds it raises TimeoutError. Neither that nor Ctrl-C stops the run.
        """
        reporter, now = PlainReporter(quiet), self.status()
        try:
            if now.active:
                with as_run_errors():
                    seconds = math.inf if timeout is None else timeout
                    now = progress.wait(self._folder, reporter, seconds)
        except KeyboardInterrupt:
            reporter.say(f"The run goes on. To end it: launcher.{self!r}.cancel()")
            raise
        if now.active:
            raise TimeoutError(f"{self.path} is still {now.state} after {timeout} seconds.")
        require_no_failure(now)
        return now

    @as_run_errors()
    def cancel(self, *, force: bool = False) -> Status:
        """Stop the run, which saves a checkpoint first. Submitting it again resumes it.

        It raises RunError if it cannot tell whether the run's job is alive, unless `force` is set.
        """
        return cancelling.cancel(self._folder, force=force)

    @as_run_errors()
    def finish(
        self, overrides: Mapping[str, Any] | None = None, *, wait: bool = False, quiet: bool = False
    ) -> Status:
        """End training now, and deliver the result and the later stages.

        On Slurm it returns at once, unless `wait` is true. `overrides` apply to the job that a
        stopped run needs for that, as in `{"slurm.time": "10m"}`.
        """
        from launcher.api import finishing

        now = finishing.call(self._folder, overrides, wait, quiet)
        require_no_failure(now)
        return now

    def _if_written(self, output: Path) -> Path | None:
        return output if self.path.is_dir() and self._folder.holds(output) else None

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Run({os.fspath(self)!r})"


def require_no_failure(now: Status) -> None:
    """Raise where a command would exit with 1."""
    if now.state in ("failed", "stopped"):
        cause = f"{now.run} {now.state} in {now.stage}: {now.error or now.reason}"
        log = now.error and now.log and f"See {now.log}"
        raise RunError("\n".join(filter(None, [cause, now.advice, log])))
