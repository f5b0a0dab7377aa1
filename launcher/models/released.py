"""Makes an adapter's names those of the released class, whichever class they were written for."""

import re
from collections.abc import Callable
from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from peft.utils.other import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.migrations.text_only import Renaming
from launcher.models.towers import is_inside, is_stored_in, language_model, towers

_PREFIX = "base_model.model."
_BODIES = ("model", "language_model.model", "model.language_model")
_HEADS = ("lm_head", "language_model.lm_head")
"""Where the text-only classes, transformers 4 and transformers 5 have a language model's parts."""
_LISTS = ("target_modules", "exclude_modules", "modules_to_save", "target_parameters")
_PATTERNS = ("rank_pattern", "alpha_pattern")


def renaming(base: PreTrainedModel) -> Renaming:
    """It changes nothing for a text model."""
    if language_model(base) is base:
        return Renaming()
    names = {module: name for name, module in base.named_modules()}
    body, head = _body(base), base.get_output_embeddings()
    parts = [*dict(body.named_children()), *dict(body.named_parameters(recurse=False))]
    moved = {
        f"{former}.{part}".lstrip("."): f"{names[body]}.{part}"
        for former in (_BODIES if base.base_model is not base or head else ("",))
        for part in parts
    }
    moved |= dict.fromkeys(_HEADS, names[head]) if head else {}
    taken = {*names.values(), *towers(base), *base.state_dict()}
    return Renaming({old: new for old, new in moved.items() if old not in taken})


def translate(adapter: peft.PeftConfig, base: PreTrainedModel) -> None:
    """Rewrite in place what the config says in the names of the language model alone."""
    for key in (*_LISTS, *_PATTERNS, "trainable_token_indices", "modules_to_tie"):
        if value := getattr(adapter, key, None):
            setattr(adapter, key, _translated(key, value, base))


def _translated(key: str, value: Any, base: PreTrainedModel) -> Any:
    moved = renaming(base)
    if not moved.moved:
        return value
    names = [name for name, _ in base.named_modules()] + [*base.state_dict()]

    def name(given: Any) -> Any:
        known = not isinstance(given, str) or any(f".{one}".endswith(f".{given}") for one in names)
        return given if known else moved.name(given)

    if isinstance(value, str):  # Such an expression is for modules alone.
        return set(_as_on_text(value, value, base)) & dict(base.named_modules()).keys() or value
    if key in _PATTERNS:
        found = {one: _as_on_text(one, rf"(.*\.)?({one})", base) for one in value}
        return {"|".join(map(re.escape, found[one])) or one: value[one] for one in value}
    if isinstance(value, dict):
        return {name(one): own for one, own in value.items()}
    return type(value)(map(name, value))


def split_off_towers(tensors: dict[str, Tensor], base: PreTrainedModel) -> dict[str, Tensor]:
    """Take the towers' tensors out of an adapter's. Returns them, unless they change nothing."""
    paths = towers(base)
    keys = [key for key in tensors if is_stored_in(key.removeprefix(_PREFIX), paths)]
    found = {key: tensors.pop(key) for key in keys}
    return found if any(_has_effect(*item) for item in found.items()) else {}


def _has_effect(key: str, tensor: Tensor) -> bool:
    """LoRA's random factor does nothing without the other, which starts at zero."""
    return not re.search(r"\.lora_(A|embedding_B)\b", key) and bool(tensor.any())


def spare_towers(adapter: peft.PeftConfig, base: PreTrainedModel) -> None:
    """Change an adapted model's config so that PEFT, given the towers too, leaves them alone."""
    found = towers(base)
    inner = [name for path, one in found.items() for name, _ in one.named_modules(prefix=path)]
    if any(name.endswith(tuple(adapter.modules_to_save or ())) for name in inner):
        saved = (n for n, one in base.named_modules() if isinstance(one, ModulesToSaveWrapper))
        adapter.modules_to_save = list(saved) or None
    matched = [name for name in inner if check_target_module_exists(adapter, name)]
    if matched and not hasattr(adapter, "exclude_modules"):
        modules = base.named_modules()
        adapter.target_modules = {name for name, one in modules if isinstance(one, BaseTunerLayer)}
    elif matched:
        paths = [path for path in found if any(is_inside(name, [path]) for name in matched)]
        own = adapter.exclude_modules or ()
        patterns = [own] if isinstance(own, str) else [rf"(.*\.)?{re.escape(n)}" for n in own]
        adapter.exclude_modules = "|".join(
            [*sorted(patterns), *(rf"{re.escape(path)}(\..*)?" for path in paths)]
        )


def _body(base: PreTrainedModel) -> nn.Module:
    """The innermost model around the embedding."""
    embedding = base.get_input_embeddings()
    models = [one for one in language_model(base).modules() if isinstance(one, PreTrainedModel)]
    return [models[0], *(one for one in models if embedding in one.modules())][-1]


def _as_on_text(written: str, pattern: str, base: PreTrainedModel) -> list[str]:
    """What it matches on the text-only class. Nothing if that is no reason to rewrite it."""
    names = {module: name for name, module in base.named_modules()}
    body, head = names[_body(base)], names.get(base.get_output_embeddings())
    own_words = {word for path in (body, *towers(base)) for word in path.split(".")} - {"model"}
    if any(word in written for word in own_words):
        return []
    try:
        matches: Callable[[str], object] = re.compile(pattern).fullmatch
    except re.error:
        return []
    inside = [n for n in (*names.values(), *base.state_dict()) if n.startswith(f"{body}.")]
    former = {name: f"model{name.removeprefix(body)}" for name in inside}
    former |= {head: "lm_head"} if head else {}
    then = [name for name, old in former.items() if matches(old)]
    if then == [name for name in former if matches(name)]:
        return []
    return [name for name in then if not name.endswith((".weight", ".bias"))]
