"""What a merge did and how it was checked. Also which files of a folder are a merge's."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from launcher import manifest
from launcher.artifacts.damage import first_damage
from launcher.manifest import Survey
from launcher.migrations import merges

REPORT_FILE = "merge_report.json"
KIND = "merged"
LEAST_KEPT = 0.9
MOST_ERROR = 0.5


class MergedAdapter(BaseModel):
    name: str
    type: str
    weight: float


class Survival(BaseModel):
    """What rounding to the output's dtype did to the update, as means over the changed tensors."""

    kept: float
    """The stored change, projected on the intended one."""
    error: float
    """The size of the rounding error, relative to the update's."""
    worst_tensor: str
    worst_kept: float

    @property
    def is_poor(self) -> bool:
        return self.kept < LEAST_KEPT or self.error > MOST_ERROR

    @property
    def is_borderline(self) -> bool:
        """Whether other tensors might well put it on the other side of the bounds."""
        excess = max((1 - self.kept) / (1 - LEAST_KEPT), self.error / MOST_ERROR)
        return 2 / 3 < excess < 3 / 2

    def figures(self) -> str:
        return f"{self.kept:.0%} of the update, with an error of {self.error:.0%} of its size"


class Widened(BaseModel):
    """Why `auto` wrote float32."""

    base_dtype: str
    survival: Survival
    """What it would have been in the base's dtype."""
    sampled: bool
    """Whether those figures are a sample's."""

    def reason(self) -> str:
        kept = f"{'about ' * self.sampled}{self.survival.figures()}"
        return f"the base's {self.base_dtype} would keep {kept}"


class Logits(BaseModel):
    """The largest differences from the base with the adapter unmerged in plain PEFT."""

    difference: float
    """With the rounding taken back. It must not exceed `tolerance`."""
    tolerance: float
    difference_as_stored: float

    def summary(self) -> str:
        stored = f"logits within {self.difference_as_stored:.1e} of plain PEFT's"
        if self.difference == self.difference_as_stored:
            return stored
        return f"{stored} as stored, and within {self.difference:.1e} before rounding"


class MergeReport(BaseModel):
    format: Literal[1] = 1
    launcher_version: str
    fingerprint: str
    base: str
    revision: str | None
    adapters: list[MergedAdapter]
    options: dict[str, Any]
    streamed: bool
    dtype: str
    widened: Widened | None = None
    tensors: int
    changed: int
    untied: bool
    survival: Survival
    checks: list[Literal["load", "probe", "read_back", "logits"]]
    not_checked: dict[str, str]
    """The checks that did not run, each with its reason."""
    logits: Logits | None
    warnings: list[str]
    seconds: dict[str, float]
    files: dict[str, int] = {}
    """The size of every other file in the folder."""

    def summary(self) -> list[str]:
        checks = {
            "load": "transformers takes its config, keys and shapes",
            "probe": "each adapted layer answers as base plus adapter",
            "read_back": "every tensor read back",
            "logits": self.logits.summary() if self.logits else "",
        }
        reasons = [self.widened.reason()] if self.widened else []
        return [
            f"{self.changed} of {self.tensors} tensors changed; {self.survival.kept:.1%} of the "
            f"update survived rounding to {self.dtype}.",
            *(f"Stored in float32, as {reason}. Load it in float32 too." for reason in reasons),
            *(["Input and output embeddings now differ, so they are untied."] * self.untied),
            f"Checked: {'; '.join(checks[name] for name in self.checks)}.",
            *(f"Not checked: {name}, as {reason}." for name, reason in self.not_checked.items()),
        ]


def read(folder: Path) -> MergeReport | None:
    try:
        return MergeReport.model_validate_json((folder / REPORT_FILE).read_bytes())
    except (OSError, ValidationError):
        return None


def survey(folder: Path) -> Survey:
    report = None if manifest.read(folder) else read(folder)
    if report and manifest.are_inside(report.files):
        return merges.survey(folder / REPORT_FILE, report.files, report.fingerprint)
    return manifest.survey_as(KIND, folder)


def problem(folder: Path) -> str | None:
    """Why the folder cannot be used as a merged model, if it cannot. Edited settings are fine."""
    found = survey(folder)
    return first_damage(found) if found.sizes else f"{folder} is not a finished merge"


def read_complete(folder: Path) -> MergeReport | None:
    return None if problem(folder) else read(folder)
