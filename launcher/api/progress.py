"""Following a run while it goes on."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

from launcher.api.reporting import Activity, Reporter
from launcher.config.fields import format_duration
from launcher.runs import metrics
from launcher.runs.folder import RunFolder, Setup
from launcher.stages import cancelling
from launcher.stages.status import Status
from launcher.stages.waiting import Watch
from launcher.threads import alongside


def wait(run: RunFolder, reporter: Reporter, timeout: float = math.inf) -> Status:
    """Follow a run to its end, and record that end where its job could not."""
    now = follow(run, reporter, timeout)
    if not now.active:
        with contextlib.suppress(PermissionError):  # someone else's run
            cancelling.settle(run)
    return now


def follow(run: RunFolder, reporter: Reporter, timeout: float = math.inf) -> Status:
    """Wait for a run that others carry out. It is still active only after a timeout."""
    watch, deadline = Watch(run), time.monotonic() + timeout
    with reporter.progress() as show:
        while (now := watch.look()).active and time.monotonic() < deadline:
            doing = f"{now.stage}: {now.state}" + (f" ({now.reason})" if now.reason else "")
            show(_activity(run, doing, (now.stage, now.state) == ("train", "running")))
            watch.sleep(deadline)
    return now


@contextlib.contextmanager
def watching(run: RunFolder, reporter: Reporter) -> Iterator[None]:
    """Show the progress of a run that this process carries out."""

    def watch(over: threading.Event) -> None:
        with reporter.progress() as show:
            while not over.wait(0.5):
                for stage, state in _states(run).items():
                    if state == "running":
                        show(_activity(run, stage, stage == "train"))

    with alongside(watch):
        yield


def _activity(run: RunFolder, doing: str, training: bool) -> Activity:
    now, setup = metrics.progress(run.metrics), run.read("setup", Setup)
    if not (training and setup) or (left := now.seconds_left(setup)) is None:
        return Activity(doing, now.step)
    figures = (
        f"step {now.step}/{setup.steps}  loss {now.loss:.4f}  "
        f"{now.tokens_per_second:,.0f} tokens/s  {format_duration(left)} left"
    )
    return Activity(doing, now.step, setup.steps, figures)


def _states(run: RunFolder) -> dict[str, str]:
    return {stage: run.record(stage).state for stage in run.submission().stages}
