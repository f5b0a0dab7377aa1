"""The tokenizer of a run: the base's, or that of the adapter which it starts from."""

import re
from pathlib import Path
from typing import Any

from launcher import imports
from launcher.artifacts.files import file_names, matching, read_settings
from launcher.artifacts.pinned import PinnedModel
from launcher.artifacts.settings import token_ids
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs.folder import RunFolder
from launcher.runs.plan import PinnedData

_VOCABULARY = ("tokenizer.json", "vocab*", "*.model", "*.tiktoken")
_TEMPLATE = "chat_template.jinja"
_COMPANIONS = (
    *_VOCABULARY,
    *("tokenizer_config.json", "added_tokens.json", _TEMPLATE, "generation_config.json"),
    *("modules.json", "reranker_config.json"),
)
_PLACEHOLDER = re.compile(r"[<\[].*(reserved|unused|extra|placeholder|special|control).*", re.I)
"""Tokens that a base holds free, for fine-tuners to rename."""


def adapter_folder(adapter: PinnedModel) -> Path | None:
    """Where it is stored how an adapter reads and ends a text, if anywhere."""
    folders = [adapter.path]
    # A run's checkpoints and rounds do not repeat its tokenizer.
    for run in map(RunFolder, adapter.path.parents[:5]):
        own = (run.checkpoints, run.rounds.path, run.fedit)
        if any(map(adapter.path.is_relative_to, own)) and run.exists():
            folders += [run.adapter, run.plan().data.cache / "tokenizer"]
    return next((one for one in folders if one.is_dir() and _has(one, *_COMPANIONS)), None)


def load_tokenizer(config: Config, model: PinnedModel, data: PinnedData) -> Any:
    tokenizer = _of_base(config, model)
    if data.tokenizer:
        where = f"adapter.init_from: {config.adapter.init_from or data.tokenizer}"
        vocabulary, added = tokenizer.get_vocab(), tokenizer.get_added_vocab()
        try:
            tokenizer = _of_adapter(data.tokenizer, tokenizer)
        except Exception as error:  # Each kind of tokenizer fails in its own way.
            raise InputError(
                f"{where} has a tokenizer that does not load as one of {model.name}: {error}"
            ) from None
        if conflict := _conflict(vocabulary, added, tokenizer.get_vocab()):
            raise InputError(
                f"{where} has a tokenizer that conflicts with that of {model.name}: {conflict}. "
                "Name the base that it was trained on."
            )
    if not all(map(str.strip, config.model.new_tokens)):
        raise InputError("model.new_tokens: a token cannot be empty.")
    # Adding a token again would reset how it treats the spaces around it.
    missing = [t for t in config.model.new_tokens if t not in tokenizer.added_tokens_encoder]
    tokenizer.add_tokens(missing, special_tokens=True)
    return tokenizer


def new_token_ids(
    tokenizer: Any, config: Config, model: PinnedModel, data: PinnedData
) -> list[int]:
    """The tokens that need rows: first those of `model.new_tokens`, then the adapter's others."""
    ids = tokenizer.convert_tokens_to_ids(list(dict.fromkeys(config.model.new_tokens)))
    if data.tokenizer:
        known = _of_base(config, model).get_vocab().values()
        return token_ids(ids, sorted({*tokenizer.get_vocab().values()}.difference(known)))
    return token_ids(ids)


def adapter_stop_ids(data: PinnedData) -> list[int]:
    """The tokens at which the initial adapter stops, which the new data may never show."""
    return token_ids(_settings(data.tokenizer, "generation_config.json").get("eos_token_id"))


def template_name(data: PinnedData) -> str:
    """Of the tokenizer's chat template."""
    own = data.tokenizer and _template(data.tokenizer)
    return "the adapter's chat template" if own else "the model's chat template"


def origin(adapter: PinnedModel, folder: Path | None) -> str:
    """For the plan."""
    if folder and _has(folder, *_VOCABULARY):
        return f"The tokenizer is that of the adapter {adapter.name}, with any tokens it added."
    if folder and _added_tokens(folder):
        return f"The tokenizer is the base's, with the tokens that {adapter.name} added."
    return f"The tokenizer is the base's, since the adapter {adapter.name} has none."


def _of_base(config: Config, model: PinnedModel) -> Any:
    with imports.quickly():
        from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            model.path, local_files_only=True, trust_remote_code=config.model.trust_remote_code
        )
    except Exception as error:  # Each kind of tokenizer fails in its own way.
        raise InputError(
            f"model.name: cannot load the tokenizer of {model.name}: {error}"
        ) from None
    if not tokenizer.encode("a b", add_special_tokens=False):
        raise InputError(f"model.name: {model.name} has no tokenizer files. Save them beside it.")
    return tokenizer


def _of_adapter(folder: Path, base: Any) -> Any:
    """What the folder lacks is the base's."""
    if _has(folder, *_VOCABULARY):
        # AutoTokenizer chooses the class by a config.json, which no adapter has.
        tokenizer = type(base).from_pretrained(folder, local_files_only=True)
        tokenizer.chat_template = tokenizer.chat_template or base.chat_template
        return tokenizer
    for number, token in sorted(_added_tokens(folder).items()):
        if token not in base.added_tokens_encoder:
            base.add_tokens([token], special_tokens=True)
        if (found := base.convert_tokens_to_ids(token)) != number:
            raise ValueError(f"its {token!r} is token {number}, but would be {found}.")
    base.chat_template = _template(folder) or base.chat_template
    return base


def _conflict(base: dict[str, int], added: dict[str, int], own: dict[str, int]) -> str | None:
    """The first id whose row in the base stands for another token than the adapter means."""
    tokens = {number: token for token, number in own.items()}
    for number, token in sorted((n, t) for t, n in base.items() - own.items()):
        other = tokens.get(number)
        if other is None and token in added and token not in own:
            continue  # The base's makers added it later.
        if other is None or other in base or not _PLACEHOLDER.fullmatch(token):
            said = "missing" if other is None else repr(other)
            return f"token {number} is {said} in the adapter and {token!r} in the base"
    return None


def _added_tokens(folder: Path) -> dict[int, str]:
    listed = _settings(folder, "tokenizer_config.json").get("added_tokens_decoder") or {}
    tokens = {number: token for token, number in _settings(folder, "added_tokens.json").items()}
    return tokens | {int(number): token["content"] for number, token in listed.items()}


def _template(folder: Path) -> Any:
    if (folder / _TEMPLATE).is_file():
        return (folder / _TEMPLATE).read_text(encoding="utf-8-sig")
    stored = _settings(folder, "tokenizer_config.json").get("chat_template")
    return {one["name"]: one["template"] for one in stored} if isinstance(stored, list) else stored


def _has(folder: Path, *patterns: str) -> bool:
    return bool(matching(file_names(folder), patterns))


def _settings(folder: Path | None, name: str) -> dict[str, Any]:
    try:
        return read_settings(folder, name) if folder and (folder / name).is_file() else {}
    except ValueError as error:
        raise InputError(f"adapter.init_from: {error}") from None
