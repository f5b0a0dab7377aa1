"""Which files of a hub model are needed. As in transformers, they are asked for by name."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import errors, try_to_load_from_cache

from launcher.artifacts.files import (
    ADAPTER_FILES,
    MODEL_FILES,
    SETTINGS,
    config_name,
    matching,
    require_config,
    weight_names,
    whole_weights,
)
from launcher.artifacts.repository import (
    FAILURES,
    HubSnapshot,
    Repository,
    from_one_commit,
    in_parallel,
    status,
)

_LISTED = (*SETTINGS, "LICENSE*", "NOTICE*", "USE_POLICY*")
_USUAL = (
    *("generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tiktoken.model"),
    *("spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"),
    *("reranker_config.json", "classifier_config.json", "LICENSE", "NOTICE"),
)
"""Tried whatever the hub lists, if it lists anything."""
_MODULES = ("modules.json", "*sentence_*.json", "[1-9]_*/config.json")


def fetch(source: Repository, *, adapter: bool, weights: bool, modules: bool) -> Path:
    """The snapshot's folder, which is named after its commit."""
    cached = source.cached()
    is_usable = cached and _is_usable(source, cached, adapter)
    # A commit never changes, so the hub has nothing to add. Nor may it, to a run that has begun.
    if cached and is_usable and (source.kept or (source.commit and source.receipt(cached.name))):
        return cached
    try:
        return from_one_commit(lambda: _download(source, adapter, weights))
    except FAILURES as error:
        if not cached or not is_usable or isinstance(error, errors.RevisionNotFoundError):
            raise ValueError(source.problem(error)) from None
        if modules and not _knows_modules(source, cached):
            raise ValueError(
                f"{source.problem(error)} The cache has its weights, but not modules.json, which "
                f"would say how it pools. If it has no such file, name the folder {cached}."
            ) from None
        return cached


def _download(source: Repository, adapter: bool, weights: bool) -> Path:
    announced, listed = None, []
    with suppress(*FAILURES, ValueError, LookupError):  # a mirror need not have the API
        info = source.info()
        announced, listed = info.sha, [file.rfilename for file in info.siblings or []]
    try:
        snapshot = source.open(config_name(adapter), announced)
    except errors.HfHubHTTPError as error:
        is_there = isinstance(error, errors.EntryNotFoundError) or (listed and not source.commit)
        if status(error) == 404 and is_there:
            require_config(source.name, listed, adapter)
        raise
    names = source.receipt(snapshot.commit)
    if names is None or not {snapshot.witness, *matching(listed, _LISTED)} <= set(names):
        names = _find(snapshot, listed, adapter)
    snapshot.download(matching(names, _LISTED))
    large = weight_names(snapshot.folder, names, adapter)
    if weights:
        snapshot.download(large)
        whole_weights(snapshot.folder, adapter)
    source.remember(snapshot.commit, names)
    return snapshot.folder


def _find(snapshot: HubSnapshot, listed: list[str], adapter: bool) -> list[str]:
    """The small files, which are fetched since they name further ones, and the weights' file."""

    def has(name: str) -> bool:
        return snapshot.has(name, expected=name in listed)

    singles = ADAPTER_FILES if adapter else MODEL_FILES.values()
    weights = next(filter(has, (one + end for one in singles for end in ("", ".index.json"))), None)
    found = [weights] if weights else []
    tried: set[str] = set()
    wanted = {snapshot.witness, *_USUAL, *matching([*listed, *found], _LISTED)}
    while new := sorted(wanted - tried):
        tried.update(new)
        there = [name for name, yes in zip(new, in_parallel(has, new), strict=True) if yes]
        found += there
        for path in snapshot.download(there):
            wanted.update(_named_in(path))
    snapshot.confirm()
    # Without them the model would pool in the wrong way, so their absence is an error.
    snapshot.download(_poolings(snapshot.folder))
    return sorted(set(found))


def _named_in(path: Path) -> Iterator[str]:
    """The files of sentence-transformers' modules, and a model's own code."""
    if path.name == "modules.json":
        for module in _modules(path.parent):
            yield from (f"{module['path']}/{n}" for n in ("config.json", "model.safetensors"))
    elif path.suffix == ".py":
        imports = re.findall(
            rb"^\s*(?:from|import)\s+\.\s*(?:import\s+)?(\w+)", path.read_bytes(), re.M
        )
        yield from (f"{name.decode()}.py" for name in imports)
    elif path.name.endswith("config.json") and isinstance(settings := _json(path), dict):
        classes = re.findall(r'"(\w+)\.\w+"', json.dumps(settings.get("auto_map")))
        yield from (f"{name}.py" for name in classes)


def _modules(folder: Path) -> list[dict[str, Any]]:
    modules = _json(folder / "modules.json")
    return [
        module
        for module in (modules if isinstance(modules, list) else [])
        if isinstance(module, dict) and re.fullmatch(r"\w+", str(module.get("path", "")))
    ]


def _poolings(folder: Path) -> list[str]:
    pooling = (module for module in _modules(folder) if str(module.get("type")).endswith("Pooling"))
    return [f"{module['path']}/config.json" for module in pooling]


def _json(path: Path) -> Any:
    """Whoever uses a broken file reports it."""
    with suppress(FileNotFoundError, ValueError):
        return json.loads(path.read_bytes())
    return None


def _is_usable(source: Repository, folder: Path, adapter: bool) -> bool:
    """Whether it has all that we fetched, or else all that is known to be needed."""
    try:
        whole_weights(folder, adapter)
    except ValueError:
        return False
    if receipt := source.receipt(folder.name):
        needed = matching(receipt, SETTINGS)
    elif adapter or any(folder.glob("*token*")):
        listed = source.cached_listing(folder.name) or []
        needed = [*matching(listed, (*_MODULES, "chat_template.jinja")), *_poolings(folder)]
    else:
        return False
    return all((folder / name).is_file() for name in [config_name(adapter), *needed])


def _knows_modules(source: Repository, folder: Path) -> bool:
    """transformers never asks for modules.json, so its absence from the cache proves nothing."""
    answer = try_to_load_from_cache(source.name, "modules.json", revision=folder.name)
    return bool(answer or source.receipt(folder.name) or source.cached_listing(folder.name))
