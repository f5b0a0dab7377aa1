"""Whether the adapter that a run starts from was trained on that run's base."""

import re
from contextlib import suppress
from pathlib import Path

from launcher import manifest
from launcher.artifacts.files import config_name, read_settings
from launcher.artifacts.pinned import PinnedModel
from launcher.errors import InputError
from launcher.models import stored

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def require_same_base(adapter: PinnedModel, model: PinnedModel) -> None:
    """A base and its tuned twin have the same shapes. What cannot be told is let through."""
    settings = read_settings(adapter.path, config_name(adapter=True))
    name = str(settings.get("base_model_name_or_path") or "")
    written = manifest.read(adapter.path)
    theirs = (written and written.about.get("base")) or _signature(name, settings.get("revision"))
    if theirs and (ours := stored.signature(model.path)):
        is_other = theirs != ours
    else:
        is_other = bool(model.revision and _HUB_NAME.fullmatch(name))
        is_other = is_other and _release(name) != _release(model.name)
    if is_other:
        other = "other weights of that name" if name == model.name else f"not on {model.name}"
        raise InputError(
            f"adapter.init_from: {adapter.name} was trained on {name}, {other}. Name its base as "
            "model.name, or insist with adapter.allow_other_base: true."
        )


def _signature(name: str, revision: str | None) -> str | None:
    """Of a folder, or of a hub model that is in the cache."""
    if Path(name).is_absolute():
        return stored.signature(Path(name))
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):
        if isinstance(file := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return stored.signature(Path(file).parent)
    return None


def _release(name: str) -> str:
    """Mirrors and quantized copies keep a model's own name."""
    own = name.rpartition("/")[2].casefold().removeprefix("meta-")
    return re.sub(r"(-unsloth)?-bnb-\dbit$", "", own)
