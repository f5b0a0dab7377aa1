"""Whether the login node could check a run, which needs the large libraries or a way to them."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from launcher import install
from launcher.cluster import prefix
from launcher.config.schema import Config
from launcher.doctor.report import Diagnosis, failed, ok, warning
from launcher.errors import InputError, RunError

_SECONDS = 120
_FIX = (
    "`check` and `submit` need the large libraries on the login node: through a slurm.python "
    "that starts here too and binds the run's folders, or in this install."
)


def examine(config: Config) -> Diagnosis:
    assert config.slurm
    # A site's file names no model or data, and those of a run need not exist yet.
    paths = {path: key for path, key in prefix.paths_of(config).items() if path.exists()}
    paths[config.output] = "output"
    warnings: list[str] = []
    try:
        if prefix.is_own(config.slurm):
            prefix.verify(config.slurm, paths, warnings.append)
        with _time_limit():
            prefix.call(config.slurm, bool, "trying slurm.python", paths, warnings.append)
    except (InputError, RunError) as error:
        return failed("login", str(error), _FIX)
    if warnings:
        return warning("login", " ".join(warnings), "Nothing, if the job's checks pass.")
    who = "Through slurm.python, the small install" if install.missing() else "This install"
    return ok("login", f"{who} can check a run before the queue.")


@contextmanager
def _time_limit() -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise RunError(f"slurm.setup and slurm.python did not start here within {_SECONDS} s.")

    before = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)
