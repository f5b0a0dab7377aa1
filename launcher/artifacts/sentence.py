"""The files that sentence-transformers keeps beside a model, read as that library reads them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from launcher.artifacts.files import read_settings
from launcher.artifacts.settings import Settings
from launcher.config.task import Pooling
from launcher.errors import InputError

MODULES = "modules.json"
MODEL = "config_sentence_transformers.json"
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_TRANSFORMER = [f"sentence_{family}_config.json" for family in _FAMILIES]
_POOLINGS: dict[Pooling, tuple[str, str]] = {
    "cls": ("cls", "pooling_mode_cls_token"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}
"""The newer name and the older switch."""
_LEAVE_TOKENS_ALONE = {"model_max_length", "max_length", "padding", "padding_side", "truncation"}
_LEAVE_TOKENS_ALONE |= {"pad_to_multiple_of", "trust_remote_code", "use_fast"}

_File = TypeVar("_File", bound=BaseModel)


class ModelSettings(BaseModel):
    """Keys that are not named here are saved again as they were."""

    model_config = ConfigDict(extra="allow")

    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    similarity_fn_name: str | None = None
    truncate_dim: PositiveInt | None = None


class TransformerSettings(BaseModel):
    max_seq_length: PositiveInt | None = None
    query_length: PositiveInt | None = None
    document_length: PositiveInt | None = None
    do_lower_case: bool | None = None
    modality_config: Settings | None = None
    query_expansion: Any = None
    processing_kwargs: dict[str, Settings] | None = None
    processor_kwargs: Settings | None = None
    tokenizer_args: Settings | None = None
    config_kwargs: Settings | None = None
    config_args: Settings | None = None
    model_kwargs: Settings | None = None
    model_args: Settings | None = None

    @property
    def on_loading(self) -> Settings:
        """The tokenizer's options."""
        return self.tokenizer_args or self.processor_kwargs or {}

    @property
    def on_calling(self) -> Settings:
        parts = self.processing_kwargs or {}
        return parts.get("text", {}) | parts.get("common", {})


class _Lengths(BaseModel):
    model_max_length: float | None = Field(None, gt=0)


@dataclass(frozen=True)
class SentenceFiles:
    """Those of a model or an adapter. A folder without them has that library's defaults."""

    folder: Path
    key: str
    """The config's, for messages."""
    name: str

    @cached_property
    def model(self) -> ModelSettings:
        return self._parsed(MODEL, ModelSettings)

    @cached_property
    def transformer(self) -> TransformerSettings:
        name = next(filter(self.read, _TRANSFORMER), _TRANSFORMER[0])
        return self._parsed(name, TransformerSettings)

    @cached_property
    def modules(self) -> dict[str, str]:
        """The folder of each, by its class."""
        file = self.folder / MODULES
        try:
            listed = json.loads(file.read_text(encoding="utf-8-sig")) if file.is_file() else []
            return {module["type"].rpartition(".")[2]: module["path"] for module in listed}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{self.key}: {file} is not a list of modules.") from None

    def length(self, of_side: int | None = None) -> int | None:
        """The most tokens of a text, given any limit for its side."""
        own = self.transformer
        # Since release 6, the length is saved with the tokenizer. Some there stand for "none".
        stored = self._parsed("tokenizer_config.json", _Lengths).model_max_length
        tokenizers = int(stored) if stored and stored < 10**9 else None
        general = own.on_loading.get("model_max_length") or own.max_seq_length or tokenizers
        return own.on_calling.get("max_length") or of_side or general

    def prompt(self, *names: str | None) -> str:
        """The first that is not empty."""
        prompts = self.model.prompts or {}
        return next(filter(None, (prompts.get(name or "") for name in names)), "")

    def pooling(self) -> Pooling | None:
        """Refuses a model that embeds otherwise than by pooling the tokens of a plain text."""
        found, oddities = None, list(self._oddities())
        if "Pooling" in self.modules:
            own = self.read(f"{self.modules['Pooling']}/config.json")
            switched = [key for key, on in own.items() if key.startswith("pooling_mode_") and on]
            mode = own.get("pooling_mode") or " and ".join(switched)
            found = next((name for name, words in _POOLINGS.items() if mode in words), None)
            if not found or not own.get("include_prompt", True):
                how = f"{mode} without the prompt" if found else mode or "an unknown way"
                oddities.append(f"pools by {how}")
        if oddities:
            raise InputError(
                f"{self.key}: {self.name} {oddities[0]}, which is not trained here. Set "
                "task.pooling to train it on plain text with a plain pooling instead."
            )
        return found

    def read(self, name: str) -> Settings:
        try:
            return read_settings(self.folder, name) if (self.folder / name).is_file() else {}
        except ValueError as error:
            raise InputError(f"{self.key}: {error}") from None

    def _oddities(self) -> Iterator[str]:
        for module in sorted(self.modules.keys() - {"Transformer", "Pooling", "Normalize"}):
            yield f"has a {module} module"
        own = self.transformer
        if "message" in (own.modality_config or {}):
            yield "puts each text into its chat template"
        if own.query_expansion:
            yield "expands its queries"
        options = own.on_loading | own.on_calling | (own.config_args or own.config_kwargs or {})
        for option in sorted(options.keys() - _LEAVE_TOKENS_ALONE):
            yield f"is used with {option}={options[option]!r}"

    def _parsed(self, name: str, kind: type[_File]) -> _File:
        try:
            return kind.model_validate(self.read(name))
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(
                f"{self.key}: {self.folder / name}: {first['loc'][0]}: {first['msg']}."
            ) from None


def save(
    folder: Path,
    transformer: Settings,
    pooling: Pooling,
    dimension: int,
    normalize: bool,
    model: Settings,
) -> None:
    """With the modules under the names that all releases of that library read."""
    names = ["Transformer", "Pooling", *["Normalize"] * normalize]
    modules = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{name}" if n else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for n, name in enumerate(names)
    ]
    write(folder / MODULES, modules)
    switches = {switch: name == pooling for name, (_, switch) in _POOLINGS.items()}
    write(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": dimension, **switches})
    write(folder / _TRANSFORMER[0], transformer)
    write(folder / MODEL, model)


def save_cross_encoder(
    folder: Path, prompt: str, max_length: int, lower_case: bool, refuse: bool
) -> None:
    """Its scores are the logits. With `refuse`, that library does not load it, and says why."""
    module = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    write(folder / MODULES, [module])
    transformer = {
        "transformer_task": "sequence-classification",
        # Otherwise a tokenizer's chat template would be put around each pair.
        "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
        "module_output_name": "scores",
        "max_seq_length": max_length,
        "do_lower_case": lower_case,
    }
    write(folder / _TRANSFORMER[0], transformer)
    model: Settings = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.Identity"}
    model |= {"prompts": {"query": prompt}, "default_prompt_name": "query"} if prompt else {}
    if refuse:
        reason = "No release scores as this model was trained. Use the code in its README.md."
        model["requirements"] = {"sentence-transformers": {"specifier": "<0", "reason": reason}}
    write(folder / MODEL, model)


def write(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
