"""Trying this machine, or a config's cluster, in one short job."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher import install, secrets
from launcher.checks.disk import require_writable
from launcher.cluster import admission
from launcher.config.layers import Layers
from launcher.config.loading import Loaded, load
from launcher.config.locations import default_cache
from launcher.config.schema import Config
from launcher.config.tree import COMMAND_LINE, Node
from launcher.config.variables import mapping_at
from launcher.doctor import login, queued
from launcher.doctor.folder import Order, Scratch, nearest
from launcher.doctor.local import LocalJob
from launcher.doctor.masking import masker
from launcher.doctor.report import NEEDS, OF_SLURM, Diagnosis, Report, blockers, not_run
from launcher.version import __version__

_STAND_INS = {"output": "./doctor", "model.name": "none", "data.train": "none"}
"""For the keys that a run needs and the doctor does not."""
_PACKAGES = [name for name in install.LARGE if name not in ("torch", "matplotlib")]
"""The survey reads torch's version by itself, and no job draws."""


def doctor(
    source: Path | None,
    overrides: Sequence[str],
    queue_timeout: int,
    say: Callable[[str], None],
    show: Callable[[Diagnosis], None],
) -> Report:
    """`show` is given each check as soon as it and those before it are settled."""
    loaded = _load(source or Node({}, COMMAND_LINE), overrides)
    config = loaded.config
    if config.slurm:
        admission.check_resources(config.slurm)
    else:
        install.require("Trying this machine", "To try a cluster, give a config with `slurm:`.")
    require_writable(config.output)
    masked, scratch = masker(config.slurm), Scratch.beside(config.output)
    verdicts = _Verdicts(scratch, bool(config.slurm), masked, show)
    job: queued.QueuedJob | LocalJob | None = None
    keep_logs = False
    try:
        with _signals_interrupt():
            scratch.fill(config, _order(config))
            if config.slurm:
                verdict, wanted = queued.request(config, scratch)
                scratch.post(verdict)
                verdicts.update()
                scratch.post(login.examine(config))
                if wanted:
                    job = queued.QueuedJob(loaded, scratch, wanted, queue_timeout, say)
            else:
                job = LocalJob(scratch)
            verdicts.update()
            if job:
                job.start()
            while job and not job.is_over():
                verdicts.update()
                time.sleep(0.5)
        verdicts.update(final=True)
        nodes, keep_logs = scratch.nodes(), not all(check.passed for check in verdicts.shown)
    finally:
        try:
            if job:
                job.close()
        finally:
            logs = scratch.remove(masked if keep_logs else None)
    return Report(
        ok=not keep_logs,
        checks=verdicts.shown,
        launcher=__version__,
        slurm=queued.slurm_version() if config.slurm else None,
        job=job.id if job else None,
        request=_masked_values(_request(config), masked),
        nodes=_masked_values([node.model_dump() for node in nodes], masked),
        logs=logs,
    )


def _load(source: Path | Node, overrides: Sequence[str]) -> Loaded:
    values = Layers.read(source, overrides).values
    stand_ins = ["sweep=null"]
    for key, value in _STAND_INS.items():
        section, _, name = key.rpartition(".")
        # A value where the section should be is a mistake, which a stand-in would hide.
        misshapen = section and not isinstance(values.get(section, {}), dict)
        if not misshapen and name not in (mapping_at(values, section) if section else values):
            stand_ins.append(f"{key}={value}")
    if "data" not in values:
        stand_ins.append("data.eval_size=1")  # as `evaluate` needs
    return load(source, [*overrides, *stand_ins])


def _order(config: Config) -> Order:
    model, cache = Path(config.model.name), config.data.cache or default_cache()
    folders = {"output": nearest(config.output), "data.cache": nearest(cache)}
    folders |= {"model.name": model} if model.is_absolute() and model.is_dir() else {}
    packages = _PACKAGES + ["bitsandbytes"] * bool(config.model.quantize)
    return Order(launcher=__version__, folders=folders, packages=packages)


class _Verdicts:
    def __init__(
        self,
        scratch: Scratch,
        on_slurm: bool,
        masked: Callable[[str], str],
        show: Callable[[Diagnosis], None],
    ) -> None:
        self._scratch, self._masked, self._show = scratch, masked, show
        self._names = [name for name in NEEDS if on_slurm or name not in OF_SLURM]
        self.shown: list[Diagnosis] = []

    def update(self, final: bool = False) -> None:
        done = self._scratch.checks()
        for name in self._names[len(self.shown) :]:
            if name not in done and not (final or blockers(name, done)):
                return
            found = done.get(name) or not_run(name, done)
            self.shown.append(Diagnosis(**_masked_values(found.model_dump(), self._masked)))
            self._show(self.shown[-1])


def _request(config: Config) -> dict[str, Any] | None:
    if not config.slurm:
        return None
    request = config.slurm.model_dump(mode="json", exclude_defaults=True)
    for section in (request, mapping_at(request, "side_jobs")):
        section.pop("env_from", None)
        if "env" in section:
            section["env"] = secrets.public(section["env"])
        if "setup" in section:
            section["setup"] = len(section["setup"])
    return request


def _masked_values(value: Any, masked: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _masked_values(item, masked) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked_values(item, masked) for item in value]
    return masked(value) if isinstance(value, str) else value


@contextmanager
def _signals_interrupt() -> Iterator[None]:
    """A terminal that closes, or `timeout`, must not leave the job in the queue."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
