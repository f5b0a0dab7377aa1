"""A model or adapter, fetched and pinned so that a queued job finds the same files offline."""

from collections.abc import Mapping
from pathlib import Path

from launcher.artifacts import digests
from launcher.artifacts.files import (
    SETTINGS,
    config_name,
    file_names,
    fingerprint,
    matching,
    require_folder,
    whole_weights,
)
from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.errors import InputError


def pin_base(
    config: Config, *, weights: bool = False, earlier: PinnedModel | None = None
) -> PinnedModel:
    """The config's model."""
    model, modules = config.model, config.task.reads_sentence_modules
    return pin(model.name, model.revision, weights=weights, modules=modules, earlier=earlier)


def pin(
    name: str,
    revision: str | None = None,
    *,
    adapter: bool = False,
    weights: bool = True,
    modules: bool = False,
    key: str = "model.name",
    earlier: PinnedModel | None = None,
) -> PinnedModel:
    """Problems start with `key`. Without `weights`, only a hub repository's small files come.

    `modules` says that sentence-transformers' files matter, which a cached model may lack.
    The commit of `earlier` is kept if it was asked for in the same words, though its branch moved.
    """
    try:
        if name.startswith(("/", ".", "~")) or Path(name).exists():
            return _pin_folder(Path(name).expanduser().absolute(), adapter, earlier)
        # Half a second, which a run on a folder need not wait for.
        from launcher.artifacts.download import fetch
        from launcher.artifacts.repository import Repository

        same = earlier and (earlier.name, earlier.asked) == (name, revision)
        kept = earlier.revision if earlier and same else None
        source = Repository(name, "model", revision or "main", kept)
        folder = fetch(source, adapter=adapter, weights=weights, modules=modules)
        return PinnedModel(
            name=name, revision=folder.name, asked=revision, path=folder, fingerprint=folder.name
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{key}: {error}") from None


def has_changed(pinned: PinnedModel, *, key: str, adapter: bool = False) -> bool:
    """Raises if its files are gone. Makes no network request."""
    now = pin(str(pinned.path), adapter=adapter, key=key, earlier=pinned)
    return pinned.revision is None and differ(pinned, now)


def pin_others(
    config: Config, earlier: Mapping[str, PinnedModel] | None = None, *, weights: bool = True
) -> dict[str, PinnedModel]:
    """The task's, by key. A link, such as a series' `current`, stands for where it points now."""
    pinned = {}
    for key, name in config.task.other_models.items():
        name = str(Path(name).resolve()) if name.startswith("/") else name
        kept = (earlier or {}).get(key)
        pinned[key] = pin(name, weights=weights, modules=True, key=key, earlier=kept)
    return pinned


def differ(earlier: PinnedModel, now: PinnedModel) -> bool:
    """Large files are read only if they were touched or copied. Then this may take minutes."""
    if earlier.fingerprint != now.fingerprint:
        return True
    if earlier.stamp in (None, now.stamp):
        return False
    return not earlier.digest or earlier.digest != digest(now)


def digest(pinned: PinnedModel) -> str | None:
    """Of its large files, if it has any. It is taken now if need be, and noted in `pinned`."""
    if pinned.stamp and not pinned.digest:
        adapter = not (pinned.path / config_name(adapter=False)).exists()
        large = digests.large_files(pinned.path, _names(pinned.path, adapter))
        pinned.digest = digests.digest(large, patient=True)
    return pinned.digest


def _pin_folder(folder: Path, adapter: bool, earlier: PinnedModel | None) -> PinnedModel:
    require_folder(folder, adapter)
    names = _names(folder, adapter)
    pinned = PinnedModel(
        name=str(folder), revision=None, path=folder, fingerprint=fingerprint(folder, names)
    )
    if large := digests.large_files(folder, names):
        pinned.stamp = digests.stamp(large)
        known = earlier.digest if earlier and earlier.stamp == pinned.stamp else None
        pinned.digest = known or digests.digest(large, patient=False)
    return pinned


def _names(folder: Path, adapter: bool) -> list[str]:
    return [*matching(file_names(folder), SETTINGS), *whole_weights(folder, adapter)]
