"""The `data:` section."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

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
_OF_OTHER_TASKS = (
    *("chosen", "rejected", "query", "pos", "neg", "pos_scores", "neg_scores", "label"),
    *("title", "id", "text_pair"),
)

GLOBAL_TEST = "global_test"
"""FedIT's name for the file of held-out rows beside its clients."""

LongRows = Literal["truncate", "drop", "refuse", "split"]
TemplateName = Literal[
    "alpaca",
    "chatml",
    "gemma",
    "llama2",
    "llama3",
    "mistral",
    "mistral_v1",
    "phi3",
    "phi4",
    "vicuna",
    "zephyr",
]
TEMPLATES: tuple[str, ...] = get_args(TemplateName)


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
    """A file, a glob, a folder or the name of a hub dataset."""
    weight: PositiveFloat = Field(default=1.0, le=1000)
    """How often each row occurs in an epoch. With 2 every row occurs twice, and with 0.25 a fixed
    quarter of the rows occurs once."""
    split: str | None = None
    """The dataset's split, or a slice of it, such as `test` or `train[:500]`. The default is
    `train` for `data.train`, and `validation` or `test` for `data.eval`."""
    subset: str | None = None
    """The subset (configuration) of a hub dataset or folder that has several."""
    revision: str | None = None
    """A hub branch, tag or commit. The run is pinned to the commit that it names at submission."""
    columns: dict[str, str] | None = None
    """The column names of this source, used in place of `data.columns`."""

    @field_validator("columns")
    @classmethod
    def _parts(cls, columns: dict[str, str] | None) -> dict[str, str] | None:
        return columns and _by_part(columns)


def judged_splits(source: Source) -> list[str]:
    """Those of a folder in BEIR's layout. Any other source has none."""
    folder = Path(source.path)
    with suppress(OSError):
        if (folder / "corpus.jsonl").is_file() and (folder / "queries.jsonl").is_file():
            return sorted(path.stem for path in folder.glob("qrels/[!.]*.tsv"))
    return []


class DataConfig(Section):
    """The rows to train and evaluate on."""

    train: PathOrName | Source | list[PathOrName | Source]
    """The training data: a file, glob, folder or hub dataset, a mapping with `path` and options, or
    a list of these."""
    eval: PathOrName | Source | list[PathOrName | Source] | None = None
    """The held-out data to evaluate on, given in the same ways as `train`."""
    eval_size: int | float | None = None
    """The fraction (0.05) or number (200) of training rows to hold out for evaluation. Give this or
    `eval`."""
    corpus: PathOrName | Source | list[PathOrName | Source] | None = None
    """For search, [the passages](search.md#the-corpus) that held-out queries and `task.mine`
    search, given in the same ways as `train`."""
    max_rows: PositiveInt | None = None
    """Use only this many rows from the start of each source, also of `eval`, and in a federated run
    of each client. They are counted before `transform` and `eval_size` apply."""
    split_by: Literal["prompt", "row"] = "prompt"
    """Which rows are kept in the same split: all rows with the same prompt (`prompt`), or only
    exact copies (`row`)."""
    train_on_eval: bool = False
    """Keep training rows that also occur in `eval`, which are otherwise left out. `split_by`
    decides which rows count as the same."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Maps the parts of a row to your column names, where those are unusual, such as `{prompt:
    query, completion: reply}`."""
    transform: Reference | None = None
    """Your function, as `file.py:name`, that takes a row and returns a row, a list of rows, or None
    to drop it."""
    ignore_columns: list[str] = Field(default_factory=list)
    """Columns, and fields of chat turns, to leave out whatever they mean, such as `[label,
    messages.loss]`."""
    system_prompt: str | None = None
    """The system prompt of the conversations that have none. It becomes the default of the template
    that is saved with the result."""
    template: TemplateName | PathOrName | None = None
    """A Jinja chat template file, or a template's name. The default is the model's own template, or
    `alpaca` if it has none."""
    template_options: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `{enable_thinking: false}`. A row's own variables
    take precedence."""
    train_on_prompt: bool = False
    """Compute the loss on every token. By default the loss mask covers only the assistant's
    turns."""
    max_length: PositiveInt | None = None
    """The maximum number of tokens in one example. By default rows are trained whole."""
    long_rows: LongRows | None = None
    """What to do with a row that is too long. The default is `truncate` for a row longer than
    `max_length`, and `refuse` for one longer than the model's context. `split` trains all of a
    plain text, in several examples."""
    shuffle: bool = True
    """Whether to shuffle the rows. If false, they are trained in file order."""
    cache: LocalPath | None = None
    """The folder for tokenized data, which all nodes must be able to read. The default is
    `HF_HOME/launcher`."""

    def sources(self, split: Literal["train", "eval", "corpus"]) -> list[Source]:
        given = getattr(self, split) or []
        listed = given if isinstance(given, list) else [given]
        return [Source(path=item) if isinstance(item, str) else item for item in listed]

    @property
    def all_sources(self) -> list[Source]:
        return [*self.sources("train"), *self.sources("eval"), *self.sources("corpus")]

    @field_validator("columns")
    @classmethod
    def _parts(cls, columns: dict[str, str]) -> dict[str, str]:
        return _by_part(columns)

    @field_validator("train", "eval", "corpus")
    @classmethod
    def _not_empty(cls, value: Any) -> Any:
        if value in ("", []) or (isinstance(value, list) and "" in value):
            raise ValueError("must name a file, glob, folder or hub dataset")
        return value

    @field_validator("system_prompt")
    @classmethod
    def _says_something(cls, text: str | None) -> str | None:
        if text is not None and not text.strip():
            raise ValueError("is empty. Give the text, or leave the key out.")
        return text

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
