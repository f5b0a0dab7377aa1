"""Finds the place of every adapter tensor in the model, before any values are read."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from peft import MODEL_TYPE_TO_PEFT_MODEL_MAPPING, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper
from transformers import PretrainedConfig, PreTrainedModel

from launcher.compat.peft import as_loaded
from launcher.errors import InputError
from launcher.merging import skeleton
from launcher.merging.checkpoint import Checkpoint
from launcher.merging.inputs import UNGATHERED, AdapterFiles, MergeJob, check_sizes, some
from launcher.merging.skeleton import plain_name
from launcher.merging.tensors import Stored, open_base, open_weights

_OTHER_BASE = "It was probably trained on another model; name that with --base."


@dataclass
class Placed:
    """One adapter, on a weightless copy of the model."""

    files: AdapterFiles
    layers: dict[str, BaseTunerLayer]
    """PEFT's layer for each of the model's tensors that lies inside one."""
    values: dict[int, Stored]
    """The values of those layers' own parameters, by the parameter's id."""
    replaced: dict[str, Stored]
    """The model's tensors that the adapter holds whole: biases, heads, resized embeddings."""

    def touches(self, name: str) -> bool:
        return name in self.layers or name in self.replaced


@dataclass
class Placement:
    kind: Any
    """The transformers class to load with."""
    config: PretrainedConfig
    """The base's own."""
    sizes: dict[str, int]
    base: Checkpoint
    adapters: list[Placed]
    why_not_streamed: str | None = None
    unplaced: set[str] = field(default_factory=set)
    """The plain names of an adapter's tensors, where placing them is left to PEFT."""

    def is_saved(self, name: str) -> bool:
        """Whether an adapter holds this tensor of the model whole."""
        twins = self.base.ties.get(name, [name])
        return any(name in a.replaced for a in self.adapters) or bool(self.unplaced & {*twins})

    @cached_property
    def new_head(self) -> bool:
        """Whether the result is another kind of model than the base, such as a classifier."""
        model = self.base.model
        other = type(model).__name__ not in (self.config.architectures or [type(model).__name__])
        new = [n for n in self.base.shapes if not (self.base.source(n) or n in self.base.fusions)]
        if not self.adapters:
            return other and bool(new) and model.base_model is not model
        return other and any(adapter.touches(name) for adapter in self.adapters for name in new)


def place(job: MergeJob) -> Placement:
    """Tries each model class that the adapter may have been made for."""
    skeleton.import_tuners(job.imports)
    for files in job.adapters:
        skeleton.peft_config(files)
    config = skeleton.base_config(job)
    base = open_base(job.base.path)
    adapters = [(files, open_weights([files.weights])) for files in job.adapters]
    for files, stored in adapters:
        check_sizes(files.weights, {key: math.prod(t.shape) for key, t in stored.items()})
    failures: list[InputError] = []
    unsure = None
    for kind in skeleton.candidates(job, config):
        try:
            model = skeleton.build(kind, config, job.trust_remote_code)
        except (ValueError, ImportError) as error:
            failures.append(InputError(f"transformers cannot build {job.base.name}: {error}"))
            continue
        sizes, *others = [skeleton.trained_sizes(model, *adapter) for adapter in adapters]
        if other := next((other for other in others if other not in ({}, sizes)), None):
            if sizes:
                raise InputError(
                    f"The adapters were trained with different sizes: {sizes} and {other}."
                )
            sizes = other

        def fresh(kind: Any = kind, sizes: dict[str, int] = sizes) -> PreTrainedModel:
            return skeleton.build(kind, skeleton.resized(config, sizes), job.trust_remote_code)

        checkpoint = Checkpoint(base, fresh() if sizes else model)
        placement = Placement(kind, config, sizes, checkpoint, [])
        if reason := job.adapters[0].why_not_streamed:
            # Such tuners may need real weights to be set up, so PEFT places them on loading.
            placement.why_not_streamed = reason
            placement.unplaced = set(map(plain_name, adapters[0][1]))
            if skeleton.has_modules(model, adapters[0][1]):
                return placement
            unsure = unsure or placement
            continue
        try:
            placement.adapters = [_place(*adapter, fresh(), checkpoint) for adapter in adapters]
            _require_weights(job, placement)
        except InputError as error:
            failures.append(error)
            continue
        return placement
    if unsure:
        return unsure
    if getattr(config, "auto_map", None) and not job.trust_remote_code:
        raise InputError(
            f"{failures[0]} If it was trained with the base's own code, allow that with "
            "--trust-remote-code."
        )
    raise failures[0]


def _place(
    files: AdapterFiles, stored: dict[str, Stored], model: PreTrainedModel, base: Checkpoint
) -> Placed:
    config = skeleton.peft_config(files)
    wrap = MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, PeftModel)
    misfit = f"{files.name} does not fit the base ({type(model).__name__})"
    try:
        with skeleton.shared_permutations():
            wrapped = wrap(model, config, low_cpu_mem_usage=True).eval()
        found = _by_parameter_name(wrapped, stored)
    except KeyError as error:
        raise InputError(f"{misfit}: it lacks the tensor {error}.") from None
    except (ValueError, TypeError, AttributeError, RuntimeError, IndexError) as error:
        raise InputError(f"{misfit}: {str(error).strip()}") from None
    state = wrapped.state_dict(keep_vars=True)
    # With a resized embedding PEFT saves its wrapper's tensors a second time, under inner names.
    known = {*state, *(key.replace(".default", "") for key in state)}
    if homeless := [key for key in found if key not in known]:
        raise InputError(f"{misfit}: there is no place for {some(homeless)}. {_OTHER_BASE}")
    found = {key: tensor for key, tensor in found.items() if key in state}
    for key, tensor in found.items():
        if tensor.shape != (wanted := tuple(state[key].shape)):
            flat = len(tensor.shape) == 1 < len(wanted)
            raise InputError(
                f"{misfit}: {key.replace('.default', '')} has the shape {list(tensor.shape)}, "
                f"not {list(wanted)}. {UNGATHERED if flat else _OTHER_BASE}"
            )
    values = {id(state[key]): t for key, t in found.items() if plain_name(key) not in base.shapes}
    own = ((k, p) for k, p in wrapped.named_parameters() if plain_name(k) not in base.shapes)
    if lacking := [key.replace(".default", "") for key, p in own if id(p) not in values]:
        raise InputError(f"{misfit}: its config calls for {some(lacking)}, which it lacks.")

    whole = {key: t for key, t in found.items() if plain_name(key) in base.shapes}
    loaded = {plain_name(key): t for key, t in whole.items() if ".modules_to_save." not in key}
    # Loading into a tied tensor changes it under all its names; a saved module is a copy.
    replaced = {twin: t for name, t in loaded.items() for twin in base.ties[name]} | loaded
    replaced |= {plain_name(key): t for key, t in whole.items() if ".modules_to_save." in key}
    return Placed(files, _layers(wrapped), values, replaced)


def _by_parameter_name(model: PeftModel, stored: dict[str, Stored]) -> dict[str, Stored]:
    """Lets PEFT rename the tensors as it would to load them, and takes what it comes up with."""
    standins = {key: torch.empty(tensor.shape, device="meta") for key, tensor in stored.items()}
    origins = {id(standin): stored[key] for key, standin in standins.items()}
    result = as_loaded(model, standins)
    if all(id(tensor) in origins for tensor in result.values()):
        return {name: origins[id(tensor)] for name, tensor in result.items()}
    # PEFT rearranged values, as for experts that were apart in transformers 4.
    result = as_loaded(model, {key: tensor.read() for key, tensor in stored.items()})
    return {name: Stored(t.dtype, tuple(t.shape), t) for name, t in result.items()}


def _layers(module: torch.nn.Module, path: str = "") -> dict[str, BaseTunerLayer]:
    if isinstance(module, BaseTunerLayer):
        inner = module.get_base_layer().named_parameters()
        return {plain_name(f"{path}{name}"): module for name, _ in inner}
    children = dict(module.named_children())
    if isinstance(module, ModulesToSaveWrapper):
        del children["original_module"]
    return {
        k: v
        for name, child in children.items()
        for k, v in _layers(child, f"{path}{name}.").items()
    }


def _require_weights(job: MergeJob, placement: Placement) -> None:
    base = placement.base
    vocabulary = placement.sizes.get("vocab_size")
    lacking = []
    for name, _ in base.model.named_parameters():
        if base.holds(name) or placement.is_saved(name):
            continue
        source, shape = base.source(name), base.shapes[name]
        if source and (vocabulary, *source.shape[1:]) != shape:
            raise InputError(
                f"{job.base.path}: {name} has the shape {list(source.shape)}, but config.json "
                f"calls for {list(shape)}. If the base is quantized, name the original with --base."
            )
        # What the base never had and nothing needs, such as an encoder's pooler, may stay away.
        if not source and (placement.new_head or any(a.touches(name) for a in placement.adapters)):
            lacking.append(name)
    if lacking:
        raise InputError(
            f"Neither {job.base.name} nor the adapter holds {some(lacking)}, so training ran on "
            "random values that were not saved. Add those modules to modules_to_save."
        )
