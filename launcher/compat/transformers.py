"""transformers' private API, most of it the loader's."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from launcher.compat.patching import replaced

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedModel

CHANGED = (ImportError, AttributeError, TypeError)
"""How the functions here fail where a release has dropped a name or changed its arguments."""
Sources = dict[str, list["Tensor"]]
"""The stored tensors that are joined or split on loading, by the pattern of their keys."""
Convert = Callable[[Sources], dict[str, "Tensor"]]
"""From those to the model's own tensors."""


class Match(NamedTuple):
    """A stored key, and the model's name for the tensor that it goes into."""

    key: str
    name: str
    converter: Any = None
    """None if the tensor is loaded as it is."""
    pattern: str = ""


def attention_implementation(model: PreTrainedModel) -> str:
    name: str = model.config._attn_implementation
    return name


def float32_modules(model: PreTrainedModel) -> Iterable[str]:
    """Parts of the names of the tensors that stay float32 whatever the model's dtype."""
    return getattr(model, "_keep_in_fp32_modules_strict", None) or ()


def from_config(kind: Any, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """What the Auto classes' `from_config` does, for an architecture's own class."""
    if hasattr(kind, "_from_config"):
        return kind._from_config(config, dtype=dtype)
    return kind(config).to(dtype)


def expect_unused(model: PreTrainedModel, patterns: Iterable[str]) -> None:
    """`from_pretrained` then passes over stored keys that match these without reporting them."""
    known = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    model._keys_to_ignore_on_load_unexpected = {*known, *patterns}


def has_masked_lm(model_type: str | None) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def mark_as_edited(generation_settings: dict[str, Any]) -> None:
    """Otherwise transformers counts a generation_config.json as a mere copy of config.json."""
    generation_settings.pop("_from_model_config", None)


def never_asking_for_trust() -> AbstractContextManager[None]:
    """Where nobody said whether to trust a model's code, refuse it and do not prompt."""
    from transformers import dynamic_module_utils

    if not hasattr(dynamic_module_utils, "TIME_OUT_REMOTE_CODE"):
        return nullcontext()
    return replaced(dynamic_module_utils, "TIME_OUT_REMOTE_CODE", 0)


def reading_with(
    read: Callable[[Tensor, torch.dtype | None], Tensor],
) -> AbstractContextManager[None]:
    """`from_pretrained` hands each mapped tensor to `read`, with the dtype it would cast it to."""
    from transformers import core_model_loading

    def materialize(stored: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        return read(stored[...], dtype)

    return replaced(core_model_loading, "_materialize_copy", materialize)


def converting_with(
    handle: Callable[[Sources, Convert], dict[str, Tensor]],
) -> AbstractContextManager[None]:
    """`from_pretrained` leaves each conversion to `handle`, which may also run it much later."""
    from transformers.core_model_loading import WeightConverter

    original = WeightConverter.convert

    def intercept(converter: Any, name: str, **context: Any) -> dict[str, Tensor]:
        def run(sources: Sources) -> dict[str, Tensor]:
            converter.collected_tensors = {key: list(tensors) for key, tensors in sources.items()}
            return _unwrapped(original(converter, name, **context))

        return handle(converter.materialize_tensors(), run)

    return replaced(WeightConverter, "convert", intercept)


def match_keys(model: PreTrainedModel, keys: Iterable[str]) -> list[Match]:
    """Where `from_pretrained` would put these keys. Those without a place are left out.

    The model then remembers its conversions as a loaded one does, for `convert_back`.
    """
    from transformers import core_model_loading as loader
    from transformers.conversion_mapping import get_model_conversion_mapping

    state, prefix = model.state_dict(keep_vars=True), model.base_model_prefix
    transforms = get_model_conversion_mapping(model)
    renamings = [one for one in transforms if isinstance(one, loader.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, loader.WeightConverter)]
    matches = []
    for key in sorted(keys, key=loader.dot_natural_key):
        name, pattern = loader.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state and pattern is None:
            matches.append(Match(key, name))
        elif name in state:
            converter = next(one for one in converters if pattern in one.source_patterns)
            matches.append(Match(key, name, converter, pattern))
    set_conversions(model, [one for one in transforms if one.was_used()])
    return matches


def convert(
    model: PreTrainedModel, matches: list[Match], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """From stored keys to the model's names, for all the matches of one name."""
    name, converter = matches[0].name, copy.deepcopy(matches[0].converter)
    for match in matches:
        converter.add_tensor(name, match.key, match.pattern, tensors[match.key])
    return _unwrapped(converter.convert(name, model=model, config=model.config))


def convert_back(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """From the model's names to the keys of the files that it was loaded from."""
    from transformers.core_model_loading import revert_weight_conversion

    stored: dict[str, Tensor] = revert_weight_conversion(model, tensors)
    return stored


def conversions(model: PreTrainedModel) -> Any:
    """How `from_pretrained` renamed and fused this model's tensors."""
    return getattr(model, "_weight_conversions", None)


def was_converted(model: Any) -> bool:
    """Whether `from_pretrained` did more to its tensors than rename them."""
    return any(getattr(one, "operations", None) for one in conversions(model) or ())


def set_conversions(model: PreTrainedModel, used: Any) -> None:
    model._weight_conversions = used


def _unwrapped(results: dict[str, Any]) -> dict[str, Tensor]:
    return {name: one[0] if isinstance(one, list) else one for name, one in results.items()}
