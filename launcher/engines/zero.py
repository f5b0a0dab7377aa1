"""DeepSpeed's ZeRO, stages 1 to 3.

DeepSpeed is told of no half precision. The frozen base has its dtype already, the adapter stays
float32 as under the other engines, and the loss scale is the loop's.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import deepspeed
import torch
from deepspeed import utils as fragments
from torch import Tensor, nn
from torch.nn import functional

from launcher.cluster.allocator import handing_back_weights
from launcher.compat import deepspeed as internals
from launcher.config.engine_request import EngineRequest
from launcher.config.schema import TrainConfig
from launcher.distributed.world import World
from launcher.engines.engine import (
    MOMENTS,
    Part,
    ProximalTerm,
    Shard,
    Source,
    adamw,
    blocks,
    language_model,
    move_buffers,
    set_rate,
    share,
)
from launcher.engines.zero_settings import deepspeed_config
from launcher.errors import RunError
from launcher.models.full import is_full
from launcher.models.tensors import trainable
from launcher.models.weights import Weights


class Zero:
    def __init__(
        self,
        module: nn.Module,
        weights: Weights,
        request: EngineRequest,
        train: TrainConfig,
        world: World,
        hidden: int,
    ) -> None:
        _join(world)
        self.world = world
        self.partitioned = request.zero_stage == 3
        self.parameters, self.full = trainable(module), is_full(module)
        self.names, self.shards_model = [*self.parameters], self.partitioned
        settings = deepspeed_config(request, train, hidden, world.topology.gpus)
        move_buffers(module, world.device)
        if self.partitioned:
            internals.reduce_after_last_call(module, blocks(module))
        # Every rank reads the base itself. DeepSpeed would send all of it from rank 0 once more.
        with internals.without_broadcasts(), handing_back_weights(self.partitioned):
            if self.partitioned:
                _partition(module, weights, settings, world)
            else:
                for parameter in module.parameters():
                    weights.place(parameter, world.device, copy=True)
            self.engine, self.optimizer, _, _ = deepspeed.initialize(
                model=module,
                optimizer=adamw(module, train),
                config=settings,
                dist_init_required=False,
            )
        # Until it is destroyed, DeepSpeed's globals and hooks keep the model and its buffers.
        weakref.finalize(self, self.engine.destroy).atexit = False
        if not self.partitioned:
            # DeepSpeed links the moments once, when only the first parameter group has any.
            internals.reset_adam(self.optimizer, self.partitioned, MOMENTS, step=0)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.partitioned or not torch.is_grad_enabled():
            with handing_back_weights(self.partitioned and not self.engine.module.training):
                output: Tensor = self.engine(*args, **kwargs)
            return output
        # Stages 1 and 2 add up gradients in the order of their arrival, and so mix them up where
        # ranks use different experts. This term gives every parameter a gradient, and since it is
        # made first, it is the last to arrive, in one order.
        nothing = 0 * torch.stack([one.sum() for one in self.parameters.values()]).sum()
        output = self.engine(*args, **kwargs) + nothing
        return output

    def accumulating(self, last: bool) -> AbstractContextManager[None]:
        # Gradients that wait are whole on every rank, which only an adapter's can afford.
        return internals.gradients_kept_local(self.engine, self.optimizer, not (last or self.full))

    def backward(self, loss: Tensor, scale: float) -> None:
        self.optimizer.override_loss_scale(scale)
        self.engine.backward(loss * self.world.size)  # DeepSpeed averages.

    def add_proximal_gradient(self, proximal: ProximalTerm, scale: float) -> None:
        pairs = [(parameter, proximal.weights[name]) for name, parameter in self.parameters.items()]
        if not self.partitioned:
            squares = torch.stack([(own - towards).square().sum() for own, towards in pairs])
            self.backward(proximal.strength / 2 * squares.sum() / self.world.size, scale)
            return
        for own, towards in pairs:
            distance = fragments.safe_get_local_fp32_param(own).detach() - self._slice(towards)
            gradient = internals.own_gradient(self.optimizer, own)
            gradient.add_(distance.to(gradient), alpha=proximal.strength * scale)

    def step(self, learning_rate: float, scale: float) -> float:
        set_rate(self.optimizer.param_groups, learning_rate)
        self.engine.step()
        return float(self.engine.get_global_grad_norm())

    def read(self, name: str, part: Part) -> Tensor:
        whole: Tensor
        if part == "weight":
            whole = fragments.safe_get_full_fp32_param(self.parameters[name])
        else:
            whole = fragments.safe_get_full_optimizer_state(self.parameters[name], part)
        return whole

    def shard(self, name: str, part: Part) -> Shard:
        """A weight is the model's own, where `read` gathers the optimizer's copy of it."""
        parameter = self.parameters[name]
        if not self.partitioned:
            if part == "weight":
                return Shard(0, parameter.detach().reshape(-1))
            return Shard(*internals.own_moment(self.optimizer, parameter, part, self.world.rank))
        if part == "weight":
            padded = internals.own_weight(parameter)
        else:
            padded = fragments.safe_get_local_optimizer_state(parameter, part)
        start = self.world.rank * len(padded)
        return Shard(start, padded[: max(internals.whole_shape(parameter).numel() - start, 0)])

    @torch.no_grad()
    def set_weights(self, source: Callable[[str], Tensor]) -> None:
        for name, parameter in self.parameters.items():
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                parameter.copy_(source(name))

    @torch.no_grad()
    def restore(self, source: Source, step: int) -> None:
        internals.reset_adam(self.optimizer, self.partitioned, MOMENTS, step)
        # The model's copy of a weight and the optimizer's are set apart.
        self.set_weights(lambda name: source(name, "weight"))
        for name, parameter in self.parameters.items():
            weight = source(name, "weight")
            if self.partitioned:
                fragments.safe_set_local_fp32_param(parameter, self._slice(weight))
            else:
                fragments.safe_set_full_fp32_param(parameter, weight)
            for moment in MOMENTS:
                value = source(name, moment)
                if self.partitioned:
                    fragments.safe_set_local_optimizer_state(parameter, self._slice(value), moment)
                else:
                    fragments.safe_set_full_optimizer_state(parameter, value, moment)

    def _slice(self, whole: Tensor) -> Tensor:
        """DeepSpeed's own setters for whole tensors forget this padding."""
        padded = functional.pad(whole.flatten(), (0, -whole.numel() % self.world.size))
        return padded.view(self.world.size, -1)[self.world.rank]


def _join(world: World) -> None:
    accelerator = deepspeed.accelerator.get_accelerator().device_name()
    if accelerator != world.device.type:
        raise RunError(
            f"DeepSpeed chose the device {accelerator}, but this rank has {world.device.type}. "
            f"Set DS_ACCELERATOR={world.device.type} in the job's environment."
        )
    internals.forgo_shared_memory_op()
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)


def _partition(module: nn.Module, weights: Weights, settings: dict[str, Any], world: World) -> None:
    """One layer at a time, so that no rank ever holds the whole model."""
    layers, zero = blocks(module), settings["zero_optimization"]
    whole = zero.get("zero_hpz_partition_size", 1) > 1  # It cuts a second, larger slice.
    # Every module that is entered fetches further ahead, by default up to 1e9 parameters.
    zero.setdefault("stage3_max_live_parameters", _table_and_two_layers(module))
    for unit in [*layers, module]:
        for parameter in unit.parameters():
            if not internals.is_partitioned(parameter):
                own = None if whole else share(parameter.numel(), world.rank, world.size)
                weights.place(parameter, world.device, copy=True, share=own)
        deepspeed.zero.Init(module=unit, config_dict_or_path=settings)
    # A leaf is gathered as a whole. That is one collective per layer, whichever experts a rank's
    # tokens choose, and it serves adapters that read weights without calling their module.
    for layer in layers:
        fragments.set_z3_leaf_module(layer, True)
        if trainable(layer):
            layer.register_forward_pre_hook(_track_input)
    # The loss reads a frozen head without calling it, so it is gathered with the root.
    model = language_model(module)
    head = model.get_output_embeddings() if model else None
    if type(head) is nn.Linear and not trainable(head):
        for parameter in head.parameters():
            deepspeed.zero.register_external_parameter(module, parameter)
    internals.install_linear(settings)


def _table_and_two_layers(module: nn.Module) -> int:
    """What the memory estimate allows to be gathered at a time."""
    model = language_model(module)
    tables = model.get_input_embeddings().parameters() if model else []
    layers = (sum(one.numel() for one in layer.parameters()) for layer in blocks(module))
    return max((table.numel() for table in tables), default=0) + 2 * max(layers, default=0)


def _track_input(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A leaf's gradients are taken once its input has one. Without, that would be too early."""
    hidden, *others = inputs
    return hidden if hidden.requires_grad else hidden.detach().requires_grad_(), *others
