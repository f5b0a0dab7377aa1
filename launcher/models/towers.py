"""The parts of a multimodal model that text never goes through: encoders and their projectors."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from launcher.compat.transformers import CHANGED, expect_unused

_ACCESSORS = (
    "get_decoder",
    "get_input_embeddings",
    "set_input_embeddings",
    "get_output_embeddings",
    "set_output_embeddings",
)


def towers(base: PreTrainedModel) -> dict[str, nn.Module]:
    """By their names in the released class, whether or not they have been removed."""
    return vars(base).get("removed_towers") or dict(_found(base))


def without_towers(released: Any) -> Any:
    """A class whose instances are the released one's, less their towers.

    `from_pretrained` builds a model on the meta device and then fills what it finds in it.
    """

    def new(_: type, *arguments: Any, **options: Any) -> PreTrainedModel:
        base = released(*arguments, **options)
        remove_towers(base)
        return base

    members = {"__new__": new, "__module__": released.__module__, "__doc__": released.__doc__}
    return type(released.__name__, (plainly_loading(released),), members)


def plainly_loading(released: Any) -> Any:
    """The class, with a `from_pretrained` that can give an account of the keys.

    One that only chains models may have its own, which also loads voices and fails on that option.
    """
    if not issubclass(released, PreTrainedModel) or released.forward is not nn.Module.forward:
        return released

    def new(_: type, *arguments: Any, **options: Any) -> Any:
        lead_to_text(base := released(*arguments, **options))
        return base

    plain = vars(PreTrainedModel)["from_pretrained"]
    members = {"__new__": new, "__module__": released.__module__, "from_pretrained": plain}
    return type(released.__name__, (released,), members)


def remove_towers(base: PreTrainedModel) -> None:
    """Take them out of the model's modules, parameters and state dict, and free their memory.

    Each stays as a plain attribute on the meta device, since models read their towers' settings.
    """
    if "removed_towers" in vars(base) or not (found := towers(base)):
        return
    kept = {
        one
        for name, one in base.named_parameters(remove_duplicate=False)
        if not is_inside(name, found)
    }
    for name, tower in found.items():
        path, _, own = name.rpartition(".")
        parent = base.get_submodule(path)
        delattr(parent, own)
        vars(parent)[own] = tower if kept & {*tower.parameters()} else tower.to("meta")
    vars(base)["removed_towers"] = found
    with suppress(*CHANGED):
        expect_unused(base, [rf"(^|\.){name.rpartition('.')[2]}\." for name in found])
    lead_to_text(base)


def lead_to_text(base: PreTrainedModel) -> None:
    """Some classes around a language model do not lead to its layers, or cannot be called."""
    if language_model(base) is base:
        return
    writer = text_generator(base)
    if writer is not base:
        vars(base)["forward"] = writer.forward
    inner = writer if writer.get_output_embeddings() else language_model(base)
    if inner is not base and inner.get_output_embeddings():
        vars(base).update({name: getattr(inner, name) for name in _ACCESSORS})


def is_inside(name: str, modules: Iterable[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{module}." for module in modules))


def is_stored_in(key: str, modules: Iterable[str]) -> bool:
    """Files of transformers 4 have the towers at the top."""
    return is_inside(key.removeprefix("model."), [one.removeprefix("model.") for one in modules])


def loose_parameters(base: PreTrainedModel) -> list[nn.Parameter]:
    """Those that lie beside the towers and serve them, such as the embedding of a line break."""
    text = language_model(base)
    around = (one for one in base.modules() if one is not text and text in one.modules())
    return [parameter for one in around for parameter in one.parameters(recurse=False)]


def language_model(base: PreTrainedModel) -> PreTrainedModel:
    """The outermost part that is made from the text config. A text model is its own."""
    kind = type(base.config.get_text_config())
    parts = (one for one in base.modules() if isinstance(one, PreTrainedModel))
    return next((one for one in parts if type(one.config) is kind), base)


def text_generator(base: PreTrainedModel) -> PreTrainedModel:
    """The model itself, unless it only chains others, as one that also speaks does."""
    if type(base).forward is not nn.Module.forward:
        return base
    text = language_model(base)
    return next((child for child in base.children() if text in child.modules()), base)


def _found(base: PreTrainedModel) -> Iterator[tuple[str, nn.Module]]:
    if not base.config.sub_configs or base.config.is_encoder_decoder:
        return
    text, head = language_model(base), text_generator(base).get_output_embeddings()
    scores = type(base).__name__.endswith("Classification")

    def beside(parent: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            if child is text or text in child.modules():
                yield from (inside if child is text else beside)(child, f"{path}{name}.")
            elif head in child.modules() or (scores and parent is base):
                continue
            elif [*child.parameters()] and not _embeds_tokens(child):
                yield path + name, child

    def inside(parent: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            if isinstance(child, PreTrainedModel) and "text" not in _modalities(child):
                yield path + name, child
            else:
                yield from inside(child, f"{path}{name}.")

    yield from (inside if text is base else beside)(base, "")


def _modalities(model: PreTrainedModel) -> tuple[str, ...]:
    given = model.input_modalities
    return (given,) if isinstance(given, str) else tuple(given)


def _embeds_tokens(module: nn.Module) -> bool:
    """Such a part holds a range of the vocabulary, so the model calls it for any text."""
    return hasattr(module, "vocab_offset")
