"""The `data:` section."""

from typing import Any, Literal

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt, field_validator, model_validator

from launcher.config.fields import LocalPath, PathOrName, Reference, Section
from launcher.errors import did_you_mean

COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question"),
    "input": ("input", "context"),
    "completion": ("output", "completion", "response", "answer"),
    "text": ("text",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "reasoning": (),
}
"""The parts of a row, each with the names under which it is found without configuration."""
_OF_OTHER_TASKS = ("chosen", "rejected", "query", "pos", "neg", "pos_scores", "neg_scores")

LongRows = Literal["truncate", "drop", "refuse"]


def _by_part(columns: dict[str, str]) -> dict[str, str]:
    parts = {name: part for part, names in COLUMNS.items() for name in names}
    parts |= {part: part for part in (*COLUMNS, *_OF_OTHER_TASKS)}
    for key in columns:
        if key not in parts:
            known = [*COLUMNS, *_OF_OTHER_TASKS]
            raise ValueError(
                f'"{key}" is not a part of a row.{did_you_mean(key, known)} The keys are '
                f"{', '.join(known)}; the values are the names in your file"
            )
    return {parts[key]: name for key, name in columns.items()}


class Source(Section):
    """One source of rows, with its options."""

    path: PathOrName
    """A file, glob, folder or hub data set."""
    weight: PositiveFloat = Field(default=1.0, le=1000)
    """How often an epoch holds each row: 2 is twice, and 0.25 a fixed quarter of the rows."""
    split: str | None = None
    """Such as `test` or `train[:500]`. By default `train`; for `eval`, `validation` or `test`."""
    subset: str | None = None
    """The subset (configuration) of a hub data set or folder that has several."""
    revision: str | None = None
    """A hub branch, tag or commit. The run is pinned to the commit that it names at submission."""
    columns: dict[str, str] | None = None
    """Replaces `data.columns` for this source."""

    @field_validator("columns")
    @classmethod
    def _parts(cls, columns: dict[str, str] | None) -> dict[str, str] | None:
        return columns and _by_part(columns)


class DataConfig(Section):
    """The rows to train and evaluate on."""

    train: PathOrName | Source | list[PathOrName | Source]
    """A file, glob, folder or hub data set; a mapping with `path` and options; or a list."""
    eval: PathOrName | Source | list[PathOrName | Source] | None = None
    """Held-out rows, given in the same ways."""
    eval_size: int | float | None = None
    """In place of `eval`: the share (0.05) or number (200) of rows to split off."""
    split_by: Literal["prompt", "row"] = "prompt"
    """Which rows stay on one side: all with the same prompt, or only exact copies."""
    train_on_eval: bool = False
    """Keep the training rows that `eval` has too, by the rule of `split_by`."""
    columns: dict[str, str] = Field(default_factory=dict)
    """The rows' own names, where they are unusual: `{prompt: query, completion: reply}`."""
    transform: Reference | None = None
    """Your function from a row to a row, a list of rows, or None to drop it."""
    ignore_columns: list[str] = Field(default_factory=list)
    """Columns and turn fields to leave out, whatever they mean: `[label, messages.loss]`."""
    template: Literal["alpaca"] | PathOrName | None = None
    """A Jinja chat template file, or `alpaca`. By default the model's own, else `alpaca`."""
    template_options: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the chat template: `{enable_thinking: false}`. A row's own ones win."""
    train_on_prompt: bool = False
    """Train on every token, not only on the assistant's turns."""
    max_length: PositiveInt | None = None
    """The most tokens in one example. By default rows are trained whole."""
    long_rows: LongRows | None = None
    """For a row past `max_length` (by default `truncate`) or the model's positions (`refuse`)."""
    shuffle: bool = True
    """If false, rows are trained in file order."""
    cache: LocalPath | None = None
    """The folder for tokenized data, which all nodes must see. By default `HF_HOME/launcher`."""

    def sources(self, split: Literal["train", "eval"]) -> list[Source]:
        given = getattr(self, split) or []
        listed = given if isinstance(given, list) else [given]
        return [Source(path=item) if isinstance(item, str) else item for item in listed]

    @field_validator("columns")
    @classmethod
    def _parts(cls, columns: dict[str, str]) -> dict[str, str]:
        return _by_part(columns)

    @field_validator("train", "eval")
    @classmethod
    def _not_empty(cls, value: Any) -> Any:
        if value in ("", []) or (isinstance(value, list) and "" in value):
            raise ValueError("must name a file, glob, folder or hub data set")
        return value

    @field_validator("eval_size", mode="before")
    @classmethod
    def _share_or_number(cls, value: Any) -> Any:
        is_number = type(value) is int and value > 0
        if not (value is None or is_number or (type(value) is float and 0 < value < 1)):
            raise ValueError("must be a share between 0 and 1, or a whole number of rows")
        return value

    @model_validator(mode="after")
    def _one_way_to_evaluate(self) -> "DataConfig":
        if self.eval is not None and self.eval_size is not None:
            raise ValueError("give eval or eval_size, not both")
        return self
