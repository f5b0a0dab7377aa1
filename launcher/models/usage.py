"""How a retrieval model is to be used: read from its base, and saved beside the result.

A bi-encoder's files are those of sentence-transformers, in the form that all its releases read.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from launcher.config.schema import Config
from launcher.config.task import Pooling
from launcher.errors import InputError
from launcher.models import kinds
from launcher.models.files import read_settings
from launcher.models.settings import of_text
from launcher.runs.plan import PinnedModel

QUESTION = (
    "Given a query A and a passage B, determine whether the passage contains an answer to the "
    "query by providing a prediction of either 'Yes' or 'No'."
)
"""FlagEmbedding's rerankers were trained with these very words, and its inference asks them."""

_PROMPTS = "config_sentence_transformers.json"
_LENGTH = "sentence_bert_config.json"
_RERANKER = "reranker_config.json"
_POOLINGS: dict[Pooling, tuple[str, str]] = {
    "cls": ("cls", "pooling_mode_cls_token"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}
"""The newer name and the older switch."""


@dataclass(frozen=True)
class BiEncoder:
    pooling: Pooling
    normalize: bool
    dimension: int
    query_instruction: str
    passage_instruction: str
    query_max_length: int
    passage_max_length: int

    @classmethod
    def of(cls, config: Config, model: PinnedModel) -> "BiEncoder":
        task, settings = config.task, read_settings(model.path)
        prompts = _optional(model, _PROMPTS).get("prompts") or {}
        own_length = _optional(model, _LENGTH).get("max_seq_length") or config.data.max_length
        longest = min(_max_length(config, model), own_length)
        text = of_text(settings)
        widths = (text.get(key) for key in ("hidden_size", "dim", "n_embd", "d_model"))
        dimension = next(filter(None, widths), 0)
        if dimension and max(task.matryoshka, default=0) > dimension:
            raise InputError(
                f"task.matryoshka: {max(task.matryoshka)} is more than the {dimension} dimensions "
                f"of {model.name}."
            )
        usual: Pooling = "mean" if kinds.is_encoder(settings) else "last"
        return cls(
            pooling=task.pooling or _own_pooling(model) or usual,
            normalize=task.normalize,
            dimension=dimension,
            query_instruction=_given(task.query_instruction, prompts.get("query")),
            passage_instruction=_given(
                task.passage_instruction, prompts.get("document") or prompts.get("passage")
            ),
            query_max_length=task.query_max_length or longest,
            passage_max_length=task.passage_max_length or longest,
        )

    def save(self, folder: Path) -> None:
        names = ["Transformer", "Pooling", *["Normalize"] * self.normalize]
        modules = [
            {
                "idx": n,
                "name": str(n),
                "path": f"{n}_{name}" if n else "",
                "type": f"sentence_transformers.models.{name}",
            }
            for n, name in enumerate(names)
        ]
        _write(folder / "modules.json", modules)
        switches = {switch: name == self.pooling for name, (_, switch) in _POOLINGS.items()}
        pooling = {"word_embedding_dimension": self.dimension, **switches}
        _write(folder / "1_Pooling" / "config.json", pooling)
        longest = max(self.query_max_length, self.passage_max_length)
        _write(folder / _LENGTH, {"max_seq_length": longest, "do_lower_case": False})
        prompts = {"query": self.query_instruction, "document": self.passage_instruction}
        similarity = "cosine" if self.normalize else "dot"
        _write(folder / _PROMPTS, {"prompts": prompts, "similarity_fn_name": similarity})


@dataclass(frozen=True)
class Reranker:
    question: str | None
    """None for a classifier."""
    query_instruction: str
    passage_instruction: str
    query_max_length: int | None
    passage_max_length: int | None
    max_length: int

    @classmethod
    def of(cls, config: Config, model: PinnedModel) -> "Reranker":
        task, own = config.task, _optional(model, _RERANKER)
        asks = kinds.kind(config, model) == "CAUSAL_LM"
        if task.question and not asks:
            raise InputError(
                f"task.question: {model.name} scores with a classification head, and is asked "
                "no question. Leave it out."
            )
        return cls(
            question=task.question or own.get("question") or QUESTION if asks else None,
            query_instruction=_given(task.query_instruction, own.get("query_instruction")),
            passage_instruction=_given(task.passage_instruction, own.get("passage_instruction")),
            query_max_length=task.query_max_length,
            passage_max_length=task.passage_max_length,
            max_length=_max_length(config, model),
        )

    def save(self, folder: Path) -> None:
        _write(folder / _RERANKER, {"format": 1, **asdict(self)})


def _max_length(config: Config, model: PinnedModel) -> int:
    positions = kinds.positions(read_settings(model.path))
    for key in ("query_max_length", "passage_max_length"):
        if positions and (getattr(config.task, key) or 0) > positions:
            raise InputError(
                f"task.{key}: {model.name} has only {positions} positions. Set it to that or less."
            )
    return min(config.data.max_length, positions or config.data.max_length)


def _own_pooling(model: PinnedModel) -> Pooling | None:
    advice = "which is not trained here. Set task.pooling to train it with a plain pooling instead."
    file = model.path / "modules.json"
    try:
        modules = json.loads(file.read_text(encoding="utf-8-sig")) if file.is_file() else []
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"model.name: {file} is not a list of modules.") from None
    if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise InputError(f"model.name: {model.name} has a {min(others)} module, {advice}")
    if "Pooling" not in paths:
        return None
    own = _optional(model, f"{paths['Pooling']}/config.json")
    switched = [key for key, on in own.items() if key.startswith("pooling_mode_") and on]
    mode = own.get("pooling_mode") or " and ".join(switched)
    found = next((name for name, words in _POOLINGS.items() if mode in words), None)
    if not found or not own.get("include_prompt", True):
        how = f"{mode} without the prompt" if found else mode or "an unknown way"
        raise InputError(f"model.name: {model.name} pools by {how}, {advice}")
    return found


def _given(setting: str | None, own: str | None) -> str:
    return own or "" if setting is None else setting


def _optional(model: PinnedModel, name: str) -> dict[str, Any]:
    try:
        return read_settings(model.path, name) if (model.path / name).is_file() else {}
    except ValueError as error:
        raise InputError(f"model.name: {error}") from None


def _write(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
