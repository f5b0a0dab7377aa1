"""What an export is and how it was checked. Also which folders are a run's exports."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from launcher import manifest
from launcher.artifacts.damage import CARD
from launcher.manifest import Survey
from launcher.runs.folder import RunFolder

REPORT_FILE = "export.json"
KIND = "export"


class Losses(BaseModel):
    """Per token. For preferences, that of the chosen answers less that of the rejected ones."""

    rows: Literal["held-out", "training"]
    tokens: int
    base: float
    trained: float
    served: float


class ExportReport(BaseModel):
    """It is handed on with the export, so it holds no path and none of the data."""

    format: Literal[1] = 1
    launcher_version: str
    name: str
    command: str = ""
    """What serves it, from within its folder."""
    checked_by: list[str] = []
    """The servers that were compared with the trained model."""
    is_served: bool = False
    """Whether the one that it is meant for was among them."""
    checked: list[str] = []
    not_checked: list[str] = []
    prompts: int = 0
    equal_answers: int = 0
    losses: Losses | None = None
    retained_gain: float | None = None
    """The share of training's gain in that loss which the served model has."""

    def headline(self) -> str:
        if not self.checked_by:
            return "not checked by a server"
        answers = f"{self.equal_answers} of {self.prompts} answers equal"
        gain = self.retained_gain
        kept = "" if gain is None else f", {gain:.0%} of the gain retained"
        return f"{answers} in {self.checked_by[-1]}{kept}"

    def summary(self) -> list[str]:
        return [*self.checked, *(f"Not checked: {text}" for text in self.not_checked)]


def read(folder: Path) -> ExportReport | None:
    try:
        return ExportReport.model_validate_json((folder / REPORT_FILE).read_bytes())
    except (OSError, ValidationError):
        return None


def survey(folder: Path) -> Survey:
    return manifest.survey_as(KIND, folder)


def damage(found: Survey) -> str | None:
    """Why it is not as it was checked, if it is not."""
    folder = found.folder
    if not found.sizes:
        return f"{folder} is not a finished export"
    lost = [name for name in (*found.missing, *found.changed) if name != CARD]
    return f"{folder / lost[0]} is missing or has changed since it was checked" if lost else None


def problem(folder: Path) -> str | None:
    return damage(survey(folder))


def folders(run: RunFolder) -> list[Path]:
    listed = ((path, manifest.read(path)) for path in sorted(run.exports.glob("[!.]*")))
    return [path for path, written in listed if written and written.kind == KIND]
