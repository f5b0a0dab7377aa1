"""What the outputs of a classifier mean. It is saved with the tokenizer, and so with the result."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from launcher.artifacts.files import read_settings
from launcher.errors import BadFileError

FILE = "classifier_config.json"
Problem = Literal["single_label", "multi_label", "regression"]
_SUFFIX = "_classification"


class ClassifierHead(BaseModel):
    format: Literal[1] = 1
    problem: Problem
    labels: list[str]
    """The name of each output."""
    pad_token_id: int | None = None
    """A decoder is read at its last other token."""
    from_marks: bool = False
    """Whether its rows list a 0 or 1 for every label, and not the labels themselves."""
    scores_answers: bool = False
    """It is a reward model, which reads a conversation in its chat template."""

    @classmethod
    def saved_in(cls, folder: Path) -> Self | None:
        """Another program may have a file of that name."""
        settings = read_settings(folder, FILE) if (folder / FILE).is_file() else {}
        try:
            return (
                cls.model_validate(settings) if {"format", "problem"} <= settings.keys() else None
            )
        except ValidationError:
            raise BadFileError(f"{folder / FILE} is damaged, or from a newer launcher.") from None

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    @property
    def settings(self) -> dict[str, Any]:
        """For transformers' config."""
        return {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {name: number for number, name in enumerate(self.labels)},
            "problem_type": self.problem + _SUFFIX * (self.problem != "regression"),
            "pad_token_id": self.pad_token_id,
        }
