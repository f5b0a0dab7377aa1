"""The locks of a run folder. They become free when their holder dies."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from launcher import locks
from launcher.events import Warned
from launcher.runs import warnings
from launcher.runs.folder import RunFolder


@contextmanager
def submitting(run: RunFolder) -> Iterator[None]:
    """Held while deciding whether to start the run, and until that is written down."""
    said: list[str] = []
    with locks.held(run.path / ".locks" / "submitting", warn=said.append):
        yield
        # Only now does a new run have a place for it.
        for message in said:
            if message not in warnings.of_stages(run):
                warnings.recorder(run)(Warned(message=message))


def working(run: RunFolder) -> AbstractContextManager[None]:
    """Held by a command that carries out stages itself."""
    return locks.held(run.path / ".locks" / "working", warn=None)


def is_worked_on(run: RunFolder) -> bool:
    """Also if the lock is not ours to read. The run's records must then do."""
    return locks.is_held(run.path / ".locks" / "working")
