"""A model or adapter, fetched and pinned so that a queued job finds the same files offline."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Any

from launcher.errors import InputError, did_you_mean
from launcher.models import header
from launcher.runs.plan import PinnedModel

HUB_TIMEOUT = 10
HASHED_WHOLE = 64 * 1024**2
"""Larger files are sampled for the fingerprint."""

_SETTINGS = (
    *("*config*.json", "*.index.json", "*processor*.json", "*.py"),
    *("*token*.json", "vocab*", "merges.txt", "*.model", "*.tiktoken"),
    *("chat_template*", "additional_chat_templates/*"),
    *("modules.json", "[1-9]_*/*"),
)
_LICENCES = ("LICENSE*", "NOTICE*")


def pin(
    name: str,
    revision: str | None = None,
    *,
    adapter: bool = False,
    weights: bool = True,
    key: str = "model.name",
    earlier: PinnedModel | None = None,
) -> PinnedModel:
    """Problems start with `key`. Without `weights`, only a hub repository's small files come.

    The commit of `earlier` is kept if it was asked for in the same words, though its branch moved.
    """
    try:
        if name.startswith(("/", ".", "~")) or Path(name).exists():
            folder = Path(name).expanduser().absolute()
            _require_folder(folder, adapter)
            files = [*_matching(_names(folder), _SETTINGS), *_weights(folder, adapter)]
            return PinnedModel(
                name=str(folder), revision=None, path=folder, fingerprint=_digest(folder, files)
            )
        same = earlier and (earlier.name, earlier.asked) == (name, revision)
        folder = _fetch(name, earlier.revision if earlier and same else revision, adapter, weights)
        return PinnedModel(
            name=name, revision=folder.name, asked=revision, path=folder, fingerprint=folder.name
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{key}: {error}") from None


def settings(folder: Path, name: str = "config.json") -> dict[str, Any]:
    """One of a model's JSON files."""
    try:
        content = json.loads((folder / name).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{folder / name} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{folder / name} does not hold a JSON object.")
    return content


def _config_name(adapter: bool) -> str:
    return "adapter_config.json" if adapter else "config.json"


def _names(folder: Path) -> list[str]:
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    paths += folder.glob("[1-9]_*/*")
    return sorted(str(path.relative_to(folder)) for path in paths if path.is_file())


def _matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    return [
        name
        for name in names
        if any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in patterns)
    ]


def _require_folder(folder: Path, adapter: bool) -> None:
    if not folder.exists():
        near = did_you_mean(folder.name, (path.name for path in folder.parent.glob("*/")))
        raise ValueError(f"there is no folder {folder}.{near}")
    if not folder.is_dir():
        raise ValueError(f"{folder} is a file. Name the folder with {_config_name(adapter)}.")
    inner = [str(path.relative_to(folder)) for path in folder.glob(f"*/{_config_name(adapter)}")]
    _require_config(str(folder), _names(folder) + inner, adapter)
    settings(folder, _config_name(adapter))


def _require_config(name: str, names: Collection[str], adapter: bool) -> None:
    wanted = _config_name(adapter)
    if wanted in names:
        return
    if not adapter and _config_name(True) in names:
        raise ValueError(f"{name} is an adapter, not a model. Name the model it was trained on.")
    inner = _matching(sorted(names), [f"*/{wanted}"])
    advice = f" Its subfolder {Path(inner[0]).parent} has one." if inner else ""
    kind = "PEFT adapter" if adapter else "transformers model"
    raise ValueError(f"{name} has no {wanted}, so it is not a {kind}.{advice}")


def _weight_names(folder: Path, names: Collection[str], adapter: bool) -> list[str]:
    """The one set of weights that transformers or PEFT would load."""
    formats = ("model.safetensors", "pytorch_model.bin")
    if adapter:
        formats = ("adapter_model.safetensors", "adapter_model.bin")
    for single in formats:
        if single in names:
            return [single]
        if f"{single}.index.json" in names:
            shards = settings(folder, f"{single}.index.json").get("weight_map")
            if shards and isinstance(shards, dict):
                return sorted(set(map(str, shards.values())))
    raise ValueError(f"{folder} has no weights: neither {formats[0]} nor {formats[1]}.")


def _weights(folder: Path, adapter: bool) -> list[str]:
    names = _weight_names(folder, _names(folder), adapter)
    for path in (folder / name for name in names):
        if not path.is_file():
            raise ValueError(f"{path} is missing. Copy or download the weights again.")
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise ValueError(f"{path} is a Git LFS pointer. Run `git lfs pull` there.")
        if path.suffix == ".safetensors":
            header.entries(path)
    return names


def _digest(folder: Path, names: Iterable[str]) -> str:
    """Of content alone. Reading all weights would take minutes, so large files are sampled."""
    digest = hashlib.sha256()
    for name in names:
        path = folder / name
        size = path.stat().st_size
        digest.update(os.fsencode(f"{name} {size}\n"))
        with path.open("rb", buffering=0) as file:
            if size <= HASHED_WHOLE:
                digest.update(hashlib.file_digest(file, "sha256").digest())
                continue
            # Around a tensor's start lies the end of the one before, where new tokens are.
            tensors = header.entries(path) if path.suffix == ".safetensors" else {}
            borders = sorted(entry.offset for entry in tensors.values())
            for offset in [*range(0, size, size // 64), *borders, size]:
                digest.update(os.pread(file.fileno(), 8192, max(offset - 4096, 0)))
    return digest.hexdigest()


def _fetch(name: str, revision: str | None, adapter: bool, weights: bool) -> Path:
    """The snapshot's folder, which is named after its commit."""
    # Half a second, which a run on a folder need not wait for.
    from huggingface_hub import HfApi, errors, snapshot_download

    def download(files: list[str], revision: str | None) -> Path:
        folder = _snapshot(name, revision, adapter)
        if folder and folder.name == info.sha and all((folder / file).exists() for file in files):
            return folder
        patterns = [escape(file) for file in files]
        return Path(str(snapshot_download(name, revision=revision, allow_patterns=patterns)))

    cached = _complete_snapshot(name, revision, adapter)
    # A commit never changes, so the hub has nothing to add.
    if cached and cached.name == revision:
        return cached
    try:
        info = HfApi().model_info(name, revision=revision, timeout=HUB_TIMEOUT)
        names = [file.rfilename for file in info.siblings or []]
        _require_config(name, names, adapter)
        # By the user's revision, so that the cache learns which commit a branch stands for.
        folder = download(_matching(names, _SETTINGS + _LICENCES), revision)
        large = _weight_names(folder, names, adapter)
        if weights:
            _weights(download(large, folder.name), adapter)
        return folder
    except errors.HFValidationError:
        raise ValueError(f'"{name}" is neither a folder nor a hub name (owner/name).') from None
    except errors.RevisionNotFoundError:
        raise ValueError(f'{name} has no revision "{revision}" on the hub.') from None
    except (OSError, errors.HTTPError) as error:
        if cached:
            return cached
        raise ValueError(_hub_problem(name, error)) from None


def _snapshot(name: str, revision: str | None, adapter: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, _config_name(adapter), revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _complete_snapshot(name: str, revision: str | None, adapter: bool) -> Path | None:
    with suppress(ValueError):
        folder = _snapshot(name, revision, adapter)
        if folder and _weights(folder, adapter) and (adapter or any(folder.glob("*token*"))):
            return folder
    return None


def _hub_problem(name: str, error: Exception) -> str:
    from huggingface_hub import constants, errors, get_token

    token = "your token has no access" if get_token() else "no token is set"
    log_in = "set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{name}"
        return f"{name} is gated, and {token}. Accept its terms at {page}, then {log_in}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{name} is neither a folder nor on the hub. Check the spelling. "
            f"If it is private, {token}: {log_in}."
        )
    cache = constants.HF_HUB_CACHE
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"{name} is not a folder, is not complete in the cache {cache}, and HF_HUB_OFFLINE "
            "forbids fetching it. Unset that, or set HF_HOME to where the model is."
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"{name} cannot be stored in {cache}: {error.strerror}. Set HF_HOME to another disk."
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return (
        f"{name} is not a folder, is not complete in the cache {cache}, and could not be fetched "
        f"from the hub ({cause}). Check the network and proxy, or name a folder."
    )
