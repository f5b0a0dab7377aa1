"""A model or adapter, fetched and pinned so that a queued job finds the same files offline."""

from contextlib import suppress
from glob import escape
from pathlib import Path

from launcher.errors import InputError
from launcher.models.files import (
    SETTINGS,
    config_name,
    file_names,
    fingerprint,
    matching,
    require_config,
    require_folder,
    weight_names,
    whole_weights,
)
from launcher.runs.plan import PinnedModel

HUB_TIMEOUT = 10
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
            require_folder(folder, adapter)
            files = [*matching(file_names(folder), SETTINGS), *whole_weights(folder, adapter)]
            return PinnedModel(
                name=str(folder), revision=None, path=folder, fingerprint=fingerprint(folder, files)
            )
        same = earlier and (earlier.name, earlier.asked) == (name, revision)
        folder = _fetch(name, earlier.revision if earlier and same else revision, adapter, weights)
        return PinnedModel(
            name=name, revision=folder.name, asked=revision, path=folder, fingerprint=folder.name
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{key}: {error}") from None


def has_changed(pinned: PinnedModel, *, key: str, adapter: bool = False) -> bool:
    """Raises if its files are gone. Makes no network request."""
    now = pin(str(pinned.path), adapter=adapter, key=key)
    return pinned.revision is None and now.fingerprint != pinned.fingerprint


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
        require_config(name, names, adapter)
        # By the user's revision, so that the cache learns which commit a branch stands for.
        folder = download(matching(names, SETTINGS + _LICENCES), revision)
        large = weight_names(folder, names, adapter)
        if weights:
            whole_weights(download(large, folder.name), adapter)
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

    config = try_to_load_from_cache(name, config_name(adapter), revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _complete_snapshot(name: str, revision: str | None, adapter: bool) -> Path | None:
    with suppress(ValueError):
        folder = _snapshot(name, revision, adapter)
        if folder and whole_weights(folder, adapter) and (adapter or any(folder.glob("*token*"))):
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
