"""The `task:` section, which is also the description of its task.

A built-in task NAME is described by `SPEC` in `launcher/tasks/NAME_spec.py`. Every command imports
those modules, so they import neither torch nor numpy, and name their heavy parts by import path.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import ConfigDict

from launcher.config.fields import Conflict, Section
from launcher.config.mining import RETRIEVER, TEACHER, MineConfig

if TYPE_CHECKING:
    from launcher.config.schema import Config

Pooling = Literal["cls", "mean", "last"]
ModelKind = Literal["CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_CLS"]
"""PEFT's names."""


class TaskSpec(Section):
    """A subclass's fields are the task's options. The rest is all that others know of the task.

    Arguments typed `Any` are of layers above this one.
    """

    # The options of a user's task are extras. For a built-in task, extras are conflicts.
    model_config = ConfigDict(extra="allow")

    type: str

    row_format: ClassVar[str]
    """The module with `parse`, `is_header` and `content_hash` for its rows."""
    encoder: ClassVar[str]
    """The class that turns rows into tokens: see `launcher.data.encoders.AnyEncoder`."""
    implementation: ClassVar[str]
    """The function from `TaskInputs` to a `Task`."""
    predictor: ClassVar[str | None] = None
    """The class that gives a row its result: see `launcher.inference.predictor.Predictor`."""
    metrics: ClassVar[Mapping[str, bool]] = {}
    """What an evaluation gives besides the loss, and for each whether higher is better."""
    learning_rates: ClassVar[tuple[float, float]] = (2e-4, 2e-5)
    """The defaults for an adapter, and for all weights."""
    model_options: ClassVar[frozenset[str]] = frozenset()
    """Options that belong to a trained model. The others define the loss, so rivals share them."""
    refused_data_keys: ClassVar[Mapping[str, str]] = {}
    """Keys of `data:` that it has no use for, each with advice."""

    is_default: ClassVar[bool] = False
    is_custom: ClassVar[bool] = False
    """It is a user's, whose options and metrics are not known until its code is imported."""
    trains_on_prompts: ClassVar[bool] = False
    """Whether it heeds `data.train_on_prompt`."""
    splits_documents: ClassVar[bool] = False
    """Whether it takes rows of plain text, which `data.long_rows: split` cuts into pieces."""
    generates_answers: ClassVar[bool] = False
    """Whether `evaluate` has the model answer held-out rows, for `exact_match`."""
    converses: ClassVar[bool] = False
    """Whether its model writes text after a prompt, and so is one to chat with and to export."""
    has_telling_columns: ClassVar[bool] = True
    """Whether rows that fit it, and not the run's task, were likely meant for it."""
    takes_encoder_models: ClassVar[bool] = False
    holds_other_models: ClassVar[bool] = False
    """Whether every rank loads its `other_models`."""
    truncates: ClassVar[bool] = False
    """Whether long texts are cut by default, as whoever uses the model will cut them."""
    reads_sentence_modules: ClassVar[bool] = False
    """Whether it needs the base's sentence-transformers modules."""
    takes_corpus: ClassVar[bool] = False
    """Whether its rows are queries with passages, so that it can have `data.corpus`."""
    reranks: ClassVar[bool] = False
    """Whether it orders the passages that a retriever has found."""
    query_metric: ClassVar[str | None] = None
    """By which the report lists the queries that gained and lost most."""

    @property
    def has_reference_model(self) -> bool:
        """Whether its held-out loss is relative to the base. Then only equal tokens compare."""
        return False

    def learning_rate(self, full: bool) -> float:
        return self.learning_rates[full]

    @property
    def mining(self) -> MineConfig | None:
        """The settings of its mine stage."""
        return None

    @property
    def searches_corpus(self) -> bool:
        """Whether an evaluation on these very rows embeds the corpus."""
        return self.takes_corpus and not (self.reranks or self.mining)

    @property
    def other_models(self) -> dict[str, str]:
        """Those that it names, by key."""
        mine = self.mining
        named = {RETRIEVER: mine.model, TEACHER: mine.teacher} if mine else {}
        return {key: name for key, name in named.items() if name}

    @property
    def loss_options(self) -> dict[str, Any]:
        """Those that define the held-out loss."""
        options = self.dump_without_folders(exclude={"type", *self.model_options})
        if self.takes_corpus:
            options["mine"] = self.mining and self.mining.teacher
        return options

    @property
    def name(self) -> str:
        """`type` without the folder of a user's file, which may move."""
        return PurePath(self.type).name

    def dump_without_folders(self, exclude: set[str] | None = None) -> dict[str, Any]:
        """The user's code goes by its file's name, since it counts by its source, and may move."""
        names = {one: PurePath(one).name for one in self.references.values()}

        def short(value: Any) -> Any:
            if isinstance(value, list):
                return [short(item) for item in value]
            return names.get(value, value) if isinstance(value, str) else value

        dump = self.model_dump(mode="json", exclude=exclude)
        return {key: short(value) for key, value in dump.items()}

    def is_comparable_with(self, other: "TaskSpec") -> bool:
        """A user's task is known by its class, so its file may be renamed."""
        return self.type.rpartition(":")[1:] == other.type.rpartition(":")[1:]

    @property
    def references(self) -> dict[str, str]:
        """The user's code that it names, by key."""
        return {}

    @property
    def sequences_per_example(self) -> int:
        """The most that a step takes of one row."""
        return 1

    @property
    def sequences_together(self) -> int:
        """The most that must share a micro-batch."""
        return self.sequences_per_example

    @property
    def sampled(self) -> tuple[int, int]:
        """How many answers a step generates for each row, and their most tokens."""
        return 0, 0

    def model_kind(self, model: Any) -> ModelKind:
        """As what it loads this `PinnedModel`."""
        return "CAUSAL_LM"

    def measured(self, config: "Config") -> Mapping[str, bool]:
        """`metrics`. For a user's task, this imports their code and checks their options."""
        return self.metrics

    def parse_row(self, config: "Config", file: Any, value: Any, ledger: Any) -> Any:
        """A record of a `PinnedFile` as the encoder takes it. Raises `BadRow`."""
        return resolve_name(self.row_format).parse(value, file.columns, ledger)

    def cache_key(self, config: "Config", model: Any, data: Any) -> list[Any]:
        """What its tokens depend on besides the rows, the tokenizer and the `data:` section."""
        return []

    # The checks, in the order in which they run.

    def conflicts(self, config: "Config") -> Iterator[Conflict]:
        """Between its options and other keys."""
        return iter(())

    def row_problem(self, config: "Config", row: Any) -> str | None:
        """Why a well-formed training row would teach nothing."""
        return None

    def head(self, config: "Config", model: Any, data: Any, init_from: Any) -> Any:
        """The `ClassifierHead` that its rows call for, if any. Raises `InputError`."""
        return None

    def try_user_code(self, config: "Config", model: Any, data: Any, vocabulary: int) -> None:
        """Raise `InputError` if it fails on a few rows or tokens. This may import torch."""

    def check_batches(self, config: "Config", batches: Iterable[Any]) -> None:
        """Raise `InputError` if these steps, as (examples, indices, step), would teach nothing."""

    def warnings(self, config: "Config", plan: Any) -> list[str]:
        """What shows once the `Plan` is whole. It may raise `InputError`, and import torch."""
        return []
