"""How a retrieval model is to be used: read from its base, and saved beside the result."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from launcher.artifacts import kinds, sentence
from launcher.artifacts.files import read_settings
from launcher.artifacts.pinned import PinnedModel
from launcher.artifacts.sentence import SentenceFiles
from launcher.artifacts.settings import Settings, of_text
from launcher.config.schema import Config
from launcher.config.task import Pooling
from launcher.errors import InputError

QUESTION = (
    "Given a query A and a passage B, determine whether the passage contains an answer to the "
    "query by providing a prediction of either 'Yes' or 'No'."
)
"""FlagEmbedding's rerankers were trained with these very words, and its inference asks them."""

FIRST_MAX_LENGTH = 1024
"""The first default. It bounds what a bi-encoder is trained on, and not what it reads in use."""

RERANKER = "reranker_config.json"
_OF_PASSAGES = ("document", "passage", "corpus")
_OF_THE_FILE = {"__version__", "model_type"}
"""These say what wrote it."""
_UNSTATED = 8192
"""The length for a model that names no positions. Its users need some limit."""


@dataclass(frozen=True)
class BiEncoderUsage:
    own: SentenceFiles
    """What the run starts from."""
    pooling: Pooling
    normalize: bool
    dimension: int
    lower_case: bool
    query_instruction: str
    passage_instruction: str
    query_max_length: int
    passage_max_length: int
    lengths: Settings
    """For the result's users."""

    @classmethod
    def of(cls, config: Config, model: PinnedModel, adapter: Path | None) -> "BiEncoderUsage":
        """`adapter` is a folder whose files, if it has any, go before the base's."""
        task, settings = _options(config), read_settings(model.path)
        own = _files(config, model, adapter, sentence.MODULES)
        text = of_text(settings)
        widths = (text.get(key) for key in ("hidden_size", "dim", "n_embd", "d_model"))
        dimension = next(filter(None, widths), 0)
        if dimension and max(task.matryoshka, default=0) > dimension:
            raise InputError(
                f"task.matryoshka: {max(task.matryoshka)} is more than the {dimension} dimensions "
                f"of {model.name}."
            )
        longest = _max_length(config, model)
        query = own.length(own.transformer.query_length) or longest
        passage = own.length(own.transformer.document_length) or longest
        usual: Pooling = "mean" if kinds.is_encoder(settings) else "last"
        return cls(
            own=own,
            pooling=task.pooling or own.pooling() or usual,
            normalize=task.normalize,
            dimension=dimension,
            lower_case=bool(own.transformer.do_lower_case),
            query_instruction=_given(task.query_instruction, own.prompt("query")),
            passage_instruction=_given(task.passage_instruction, own.prompt(*_OF_PASSAGES)),
            query_max_length=task.query_max_length or min(query, longest),
            passage_max_length=task.passage_max_length or min(passage, longest),
            lengths=_saved_lengths(config, model, own),
        )

    @property
    def changes_similarity(self) -> bool:
        """Whether the model ranked passages otherwise than it will."""
        name = self.own.model.similarity_fn_name or "cosine"
        if "Normalize" in self.own.modules:
            return not self.normalize or name == "manhattan"
        return name != ("cosine" if self.normalize else "dot")

    def save(self, folder: Path) -> None:
        own = self.own
        transformer = own.transformer.model_dump(
            include={"model_args", "model_kwargs"}, exclude_none=True
        )
        transformer |= self.lengths | {"do_lower_case": self.lower_case}
        of_pairs = () if "Pooling" in own.modules else ("requirements", "activation_fn")
        model = own.model.model_dump(exclude={*_OF_THE_FILE, *of_pairs}, exclude_none=True)
        # Whoever asks for the passages' prompt by another of its names gets the trained one too.
        before = own.prompt(*_OF_PASSAGES)
        names = ["document", *(name for name in _OF_PASSAGES if own.prompt(name) == before != "")]
        prompts = dict.fromkeys(names, self.passage_instruction)
        model["prompts"] = model.get("prompts", {}) | {"query": self.query_instruction} | prompts
        normalize = "Normalize" in own.modules
        if self.changes_similarity or "Pooling" not in own.modules:
            normalize = self.normalize
            model["similarity_fn_name"] = "cosine" if normalize else "dot"
        sentence.save(folder, transformer, self.pooling, self.dimension, normalize, model)


@dataclass(frozen=True)
class RerankerUsage:
    question: str | None
    """None for a classifier."""
    query_instruction: str
    passage_instruction: str
    query_max_length: int | None
    passage_max_length: int | None
    max_length: int
    lower_case: bool

    @classmethod
    def of(cls, config: Config, model: PinnedModel, adapter: Path | None) -> "RerankerUsage":
        """`adapter` is a folder whose files, if it has any, go before the base's."""
        task, own = _options(config), _files(config, model, adapter, RERANKER).read(RERANKER)
        base = SentenceFiles(model.path, "model.name", model.name)
        asks = kinds.kind(config, model) == "CAUSAL_LM"
        if task.question and not asks:
            raise InputError(
                f"task.question: {model.name} scores with a classification head, and is asked "
                "no question. Leave it out."
            )
        # A CrossEncoder puts its default prompt before the query. A bi-encoder's is not for pairs.
        crosses = not asks and "Pooling" not in base.modules
        prompt = base.prompt(base.model.default_prompt_name) if crosses else ""
        longest = _max_length(config, model)
        keeps_length = crosses and not (config.data.max_length and base.read(RERANKER))
        return cls(
            question=task.question or own.get("question") or QUESTION if asks else None,
            query_instruction=_given(task.query_instruction, own.get("query_instruction", prompt)),
            passage_instruction=_given(task.passage_instruction, own.get("passage_instruction")),
            query_max_length=task.query_max_length or own.get("query_max_length"),
            passage_max_length=task.passage_max_length or own.get("passage_max_length"),
            max_length=min(longest, (keeps_length and base.length()) or longest),
            lower_case=bool(base.transformer.do_lower_case),
        )

    def save(self, folder: Path) -> None:
        sentence.write(folder / RERANKER, {"format": 1, **asdict(self)})
        # It would load, and give other scores without a word.
        refusal = bool(self.question or self.passage_instruction)
        sentence.save_cross_encoder(
            folder, self.query_instruction, self.max_length, self.lower_case, refusal
        )


def _options(config: Config) -> Any:
    """Their class lies with the task, in a layer above this one."""
    return config.task


def _max_length(config: Config, model: PinnedModel) -> int:
    positions = kinds.positions(read_settings(model.path))
    for key in ("query_max_length", "passage_max_length"):
        if positions and (getattr(config.task, key) or 0) > positions:
            raise InputError(
                f"task.{key}: {model.name} has only {positions} positions. Set it to that or less."
            )
    return kinds.max_length(config, model) if positions else config.data.max_length or _UNSTATED


def _saved_lengths(config: Config, model: PinnedModel, own: SentenceFiles) -> Settings:
    task, longest = _options(config), _max_length(config, model)
    chosen = config.data.max_length not in (None, FIRST_MAX_LENGTH)
    most = longest if chosen else kinds.positions(read_settings(model.path))

    def kept(of_side: int | None) -> int:
        length = own.length(of_side) or longest
        return min(length, most or length)

    sides = {
        "query_length": task.query_max_length or kept(own.transformer.query_length),
        "document_length": task.passage_max_length or kept(own.transformer.document_length),
    }
    given = task.query_max_length or task.passage_max_length
    general = max(sides.values()) if given else kept(None)
    # Older releases of sentence-transformers fail on these two keys, so only those that matter.
    return {"max_seq_length": general} | {key: n for key, n in sides.items() if n != general}


def _files(config: Config, model: PinnedModel, adapter: Path | None, sign: str) -> SentenceFiles:
    if adapter and (adapter / sign).is_file():
        return SentenceFiles(adapter, "adapter.init_from", config.adapter.init_from or str(adapter))
    return SentenceFiles(model.path, "model.name", model.name)


def _given(setting: str | None, own: str | None) -> str:
    return own or "" if setting is None else setting
