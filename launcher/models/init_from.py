"""`adapter.init_from`: a stored adapter's tensors, put into a model that is to be trained on."""

import copy
import re
from collections.abc import Iterable
from pickle import UnpicklingError

import peft
import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel

from launcher.artifacts.pinned import PinnedModel
from launcher.errors import InputError
from launcher.models import released
from launcher.models.tensors import also_save, carry, saved_tensors, trainable
from launcher.models.tokens import resize, vocabulary_layers

_PREFIX = "base_model.model."
_WRAPPED = ("original_module.", "base_layer.", "token_adapter.base_layer.")
"""Where PEFT's wrappers keep the frozen layer."""
_VOCABULARY_AXES = {
    **dict.fromkeys([f"{inner}weight" for inner in ("", *_WRAPPED)], 0),
    "lora_embedding_A": 1,
}
_REPEATED = re.compile(
    r"((original_module|(token_adapter\.)?base_layer|modules_to_save(\.default)?)\.)?(weight|bias)"
    r"|token_adapter\.trainable_tokens_(original|delta)(\.default)?"
)
"""With its embeddings, PEFT saves everything that their wrappers hold."""


class InitialAdapter:
    def __init__(self, source: PinnedModel, adapter: peft.PeftConfig, base_name: str) -> None:
        self._where, self._base_name = f"adapter.init_from: {source.name}", base_name
        try:
            self._stored: dict[str, Tensor] = peft.load_peft_weights(str(source.path), device="cpu")
        except (SafetensorError, UnpicklingError, RuntimeError, EOFError):
            raise InputError(
                f"{self._where} has weights that cannot be read. Copy or download them again."
            ) from None
        self._adapter = adapter
        self._whole: tuple[str, ...] = ()
        self._indices: list[int] | dict[str, list[int]] = {}
        self._towers: dict[str, Tensor] = {}
        self._layers: list[str] = []
        self._replaced: list[str] = []

    def restore_embeddings(self, base: PreTrainedModel) -> None:
        """Give the base the vocabulary and the frozen rows that the adapter was trained with."""
        self._rename_for(base)
        self._layers = list(vocabulary_layers(base))
        rows = len(base.get_input_embeddings().weight)
        if (trained := self._vocabulary() or rows) != rows:
            resize(base, trained)
            self._replaced += self._layers
        for name, layer in vocabulary_layers(base).items():
            places = _WRAPPED if name.endswith(self._whole) else ("", *_WRAPPED)
            for part, own in layer.named_parameters():
                for key in (f"{_PREFIX}{name}.{place}{part}" for place in places):
                    if (stored := self._stored.get(key)) is None:
                        continue
                    if stored.shape != own.shape:
                        raise self._misfit(key, list(stored.shape), list(own.shape))
                    # PEFT saves whole embeddings beside some adapters, though they are the base's.
                    if not own.is_meta and not torch.equal(stored.to(own), own):
                        own.data = stored.to(own.device, copy=True)
                        self._replaced.append(name)

    def require_fit(self, model: peft.PeftModel) -> None:
        """By shapes alone, so a skeleton will do."""
        stored, own = self._aligned(model), saved_tensors(model)

        def patterns(keys: Iterable[str]) -> dict[str, str]:
            return {key: re.sub(r"\.\d+\.", ".N.", key) for key in keys}

        # PEFT renames some keys while loading. Those are left for the job to check.
        on_both_sides = {*patterns(stored).values()} & {*patterns(own).values()}
        for key, kind in patterns(stored | own).items():
            shapes = [list(side[key].shape) if key in side else "missing" for side in (stored, own)]
            if kind in on_both_sides and shapes[0] != shapes[1]:
                raise self._misfit(key, *shapes)

    def load(self, model: peft.PeftModel) -> None:
        """Give an unsharded model the adapter's values, all of them or none."""
        stored, own, everything = self._aligned(model), saved_tensors(model), model.state_dict()
        for key in (stored.keys() & everything.keys()) - own.keys():
            if not torch.equal(stored.pop(key).to(everything[key]), everything[key]):
                raise InputError(
                    f"{self._where} replaces the base's {key}. Merge it, and train on the merged "
                    "model."
                )
        try:
            report = peft.set_peft_model_state_dict(model, stored)
        except (KeyError, RuntimeError) as error:
            raise InputError(f"{self._where} does not fit this model: {error}") from error
        missing = set(report.missing_keys) & trainable(model).keys()
        if misfits := sorted({*missing, *report.unexpected_keys}):
            raise InputError(
                f"{self._where} does not fit this model: {len(misfits)} tensors, such as "
                f"{misfits[0]}, are only in one of the two. Was it trained on another base?"
            )
        also_save(model, self._frozen_keys(model))
        carry(model, self._towers)

    def _rename_for(self, base: PreTrainedModel) -> None:
        """It may have been made on a multimodal model's language model alone, or on its towers."""
        adapter = self._adapter
        released.translate(adapter, base)
        self._towers = released.split_off_towers(self._stored, base)
        keys = released.renaming(base).keys(self._stored)
        self._stored = {key: self._stored[former] for key, former in keys.items()}
        tied = getattr(adapter, "modules_to_tie", None)
        self._whole = (*(adapter.modules_to_save or ()), *(tied or ()))
        self._indices = copy.copy(getattr(adapter, "trainable_token_indices", None) or {})

    def _vocabulary(self) -> int | None:
        axes = {
            f"{_PREFIX}{name}.{part}": axis
            for name in self._layers
            for part, axis in _VOCABULARY_AXES.items()
        }
        axes |= {f"{_PREFIX}{head}.lora_B.weight": 0 for head in self._layers[1:]}
        found = ((self._stored[key], axis) for key, axis in axes.items() if key in self._stored)
        return next((one.shape[axis] for one, axis in found if one.ndim == 2), None)

    def _aligned(self, model: peft.PeftModel) -> dict[str, Tensor]:
        """The stored tensors, with the model's initial values for tokens that they do not know."""
        stored, own = dict(self._stored), saved_tensors(model)
        for name in self._layers:
            prefix = f"{_PREFIX}{name}."
            for key in stored.keys() - own.keys():
                if key.startswith(prefix) and _REPEATED.fullmatch(key.removeprefix(prefix)):
                    del stored[key]
            for key in (key for key in own if key.startswith(prefix)):
                if key in stored:
                    stored[key] = _extended(stored[key], own[key], int("embedding_A" in key))
                elif self._is_new(name, key.removeprefix(prefix)):
                    stored[key] = own[key]
        return stored

    def _is_new(self, layer: str, part: str) -> bool:
        """Whether only `model.new_tokens` made this tensor part of the adapter."""
        if part.endswith("trainable_tokens_delta"):
            named = self._indices if isinstance(self._indices, dict) else self._layers[:1]
            return not layer.endswith(tuple(named))
        return part in ("weight", "bias") and not layer.endswith(self._whole)

    def _frozen_keys(self, model: peft.PeftModel) -> list[str]:
        """Of the embeddings that are not the base's, under each name by which they are in use."""
        state = model.state_dict(keep_vars=True)
        keys = [
            f"{_PREFIX}{name}.{place}{part}"
            for name in self._replaced
            for place in ("", *_WRAPPED)
            for part in ("weight", "bias")
        ]
        replaced = {state[key] for key in keys if key in state}
        return [key for key, one in state.items() if one in replaced and _WRAPPED[0] not in key]

    def _misfit(self, key: str, stored: object, own: object) -> InputError:
        return InputError(
            f"{self._where} does not fit {self._base_name}: {key} is {stored} in the adapter and "
            f"{own} on the model. Name the base that it was trained on."
        )


def _extended(stored: Tensor, own: Tensor, axis: int) -> Tensor:
    """Any other difference than more tokens is left, to be reported as a misfit."""
    theirs, ours = stored.movedim(axis, 0), own.detach().movedim(axis, 0)
    if theirs.shape[1:] != ours.shape[1:] or len(theirs) >= len(ours):
        return stored
    return torch.cat([theirs.to(ours), ours[len(theirs) :]]).movedim(0, axis)
