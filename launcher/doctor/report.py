"""The checks, what each needs, and the report that they make up."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

Status = Literal["ok", "warning", "failed", "not_run"]

ENGINES = ("ddp", "fsdp", "zero3")
"""DeepSpeed is last, because it replaces parts of torch for good."""
OF_SLURM = ("request", "login", "setup")
NEEDS: dict[str, tuple[str, ...]] = {
    "request": (),
    "login": (),
    "setup": (),
    "python": ("setup",),
    "versions": ("python",),
    "folder": ("python",),
    "locks": ("folder",),
    "interface": ("python",),
    "devices": ("versions", "folder", "interface"),
    "rendezvous": ("devices",),
    "all-reduce": ("rendezvous",),
    "model": ("all-reduce",),
    **dict.fromkeys(ENGINES, ("model",)),
    "kernels": ("ddp",),
    "merge": ("ddp",),
}
"""Every check in its order, with those that must have passed before it can run."""


class Diagnosis(BaseModel):
    name: str
    status: Status
    message: str
    fix: str | None = None
    figures: dict[str, Any] = Field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return self.status in ("ok", "warning")


def ok(name: str, message: str, **figures: Any) -> Diagnosis:
    return Diagnosis(name=name, status="ok", message=message, figures=figures)


def warning(name: str, message: str, fix: str, **figures: Any) -> Diagnosis:
    return Diagnosis(name=name, status="warning", message=message, fix=fix, figures=figures)


def failed(name: str, message: str, fix: str, **figures: Any) -> Diagnosis:
    return Diagnosis(name=name, status="failed", message=message, fix=fix, figures=figures)


def blockers(name: str, done: dict[str, Diagnosis]) -> list[str]:
    """The failed checks that keep this one from running."""
    found = []
    for need in NEEDS[name]:
        has_failed = need in done and done[need].status == "failed"
        found += [need] if has_failed else blockers(need, done)
    return list(dict.fromkeys(found))


def upcoming(done: dict[str, Diagnosis]) -> str | None:
    """The first check that the job can still run."""
    left = (name for name in NEEDS if name not in done and name not in OF_SLURM)
    return next((name for name in left if not blockers(name, done)), None)


def not_run(name: str, done: dict[str, Diagnosis]) -> Diagnosis:
    causes = blockers(name, done) or [one.name for one in done.values() if one.status == "failed"]
    return Diagnosis(name=name, status="not_run", message=f"because {listed(causes)} failed")


def listed(names: Iterable[str], most: int = 4) -> str:
    *others, last = words = list(names) or ["nothing"]
    if len(words) > most:
        others, last = words[: most - 1], f"{len(words) - most + 1} more"
    return f"{', '.join(others)} and {last}" if others else last


class NodeFacts(BaseModel):
    """What a rank finds on its node without importing torch."""

    name: str
    python: str
    system: str
    versions: dict[str, str | None]
    """None for a package that is not installed."""
    gpu_build: str | None
    """Such as `CUDA 13.0`, or None if torch is built for CPUs only."""
    folder_problem: str | None
    unseen: list[str]
    """The keys of the config whose folders it lacks."""
    sees_lock: bool
    """Whether it finds the lock held that the job's first process holds."""
    no_flock: str | None
    """Why it cannot use flock."""
    interfaces: dict[str, str]
    """Those that are up, each with its address."""
    interface_problem: str | None
    variables: dict[str, str | None]
    """Those of the communication libraries and the GPUs. None if one could be a secret."""


class Report(BaseModel):
    ok: bool
    """Whether a run would work."""
    checks: list[Diagnosis]
    launcher: str
    slurm: str | None
    """Its version."""
    job: str | None
    request: dict[str, Any] | None
    """The `slurm:` section, with only the number of its setup lines."""
    nodes: list[NodeFacts]
    logs: Path | None
    """Where they were kept, after a failure."""
