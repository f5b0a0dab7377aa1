"""What a merge did and how it was checked. A folder without this file is not a finished merge."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

REPORT_FILE = "merge_report.json"


class Source(BaseModel):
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


class Logits(BaseModel):
    """The largest differences from the base with the adapter unmerged in plain PEFT."""

    difference: float
    """With the rounding taken back. It must not exceed `tolerance`."""
    tolerance: float
    difference_as_stored: float


class Report(BaseModel):
    format: Literal[1] = 1
    launcher_version: str
    fingerprint: str
    base: str
    revision: str | None
    adapters: list[Source]
    options: dict[str, Any]
    streamed: bool
    dtype: str
    tensors: int
    changed: int
    untied: bool
    survival: Survival
    checks: list[Literal["probe", "read_back", "logits"]]
    not_checked: dict[str, str]
    """The checks that did not run, each with its reason."""
    logits: Logits | None
    warnings: list[str]
    seconds: dict[str, float]
    files: dict[str, int] = {}
    """The size of every other file in the folder."""

    def summary(self) -> list[str]:
        checks = {
            "probe": "each adapted layer answers as base plus adapter",
            "read_back": "every tensor read back",
            "logits": f"logits within {self.logits.difference:.1e} of plain PEFT's"
            if self.logits
            else "",
        }
        return [
            f"{self.changed} of {self.tensors} tensors changed; {self.survival.kept:.1%} of the "
            f"update survived rounding to {self.dtype}.",
            *(["Input and output embeddings now differ, so they are untied."] * self.untied),
            f"Checked: {'; '.join(checks[name] for name in self.checks)}.",
            *(f"Not checked: {name}, as {reason}." for name, reason in self.not_checked.items()),
        ]


def read_complete(folder: Path) -> Report | None:
    """The folder's report, if all the files that it lists are there."""
    try:
        report = Report.model_validate_json((folder / REPORT_FILE).read_bytes())
        intact = all((folder / name).stat().st_size == size for name, size in report.files.items())
    except (OSError, ValidationError):
        return None
    return report if intact else None
