"""FSDP2, layer by layer. It is applied here because accelerate would give DDP on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from launcher.cluster.allocator import handing_back_weights
from launcher.compat.torch import exchange_unused_gradients
from launcher.config.engine_request import EngineRequest
from launcher.config.schema import TrainConfig
from launcher.distributed.world import World
from launcher.engines.engine import (
    MOMENTS,
    Part,
    ProximalTerm,
    Shard,
    Source,
    blocks,
    language_model,
    move_buffers,
    share,
)
from launcher.engines.optimizer import Optimizer, local
from launcher.models.full import is_full
from launcher.models.weights import Weights


class Fsdp:
    @handing_back_weights()
    def __init__(
        self,
        module: nn.Module,
        weights: Weights,
        request: EngineRequest,
        train: TrainConfig,
        world: World,
    ) -> None:
        self.world = world
        self.mesh = _mesh(request, world)
        self.shards, self.place = self.mesh["shards"].size(), self.mesh.get_local_rank("shards")
        offload = OffloadPolicy()
        if request.offload_parameters or request.offload_optimizer:  # FSDP has both or neither.
            offload = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")
        self.full, precision = is_full(module), MixedPrecisionPolicy()
        if self.full and weights.dtype != torch.float32:
            # Left to autocast, a cast of every gathered weight would wait for the backward pass.
            precision = MixedPrecisionPolicy(
                weights.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
            )
        move_buffers(module, world.device)
        for unit in [*_untied_embedding(module), *blocks(module), module]:
            for parameter in unit.parameters():
                if not isinstance(parameter, DTensor):
                    row = parameter.shape[1:].numel()
                    part = share(parameter.numel(), self.place, self.shards, row)
                    weights.place(parameter, world.device, share=part)
            # The root holds the head, which the backward pass needs at once.
            reshard = request.reshard_after_forward and unit is not module
            fully_shard(
                unit,
                mesh=self.mesh,
                reshard_after_forward=reshard,
                mp_policy=precision,
                offload_policy=offload,
            )
        assert isinstance(module, FSDPModule)
        # Ranks whose tokens went to different experts must still exchange the same tensors.
        exchange_unused_gradients(module)
        self.module = module
        self.optimizer = Optimizer(module, train, world, replicas=world.size // self.shards)
        self.names, self.shards_model = [*self.optimizer.parameters], True

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        with handing_back_weights(not self.module.training):
            output: Tensor = self.module(*args, **kwargs)
        return output

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        # Gradients that wait are whole on every rank, which only an adapter's can afford.
        self.module.set_requires_gradient_sync(last or self.full)
        return nullcontext()

    def backward(self, loss: Tensor, scale: float) -> None:
        (loss * (scale * self.world.size)).backward()  # FSDP averages.

    def add_proximal_gradient(self, proximal: ProximalTerm, scale: float) -> None:
        for name, weight in proximal.weights.items():
            self.optimizer.add_proximal_gradient(name, self._own(weight), proximal.strength * scale)

    def step(self, learning_rate: float, scale: float) -> float:
        return self.optimizer.step(learning_rate, scale)

    def read(self, name: str, part: Part) -> Tensor:
        shard = self.optimizer.tensor(name, part).to(self.world.device)
        assert isinstance(shard, DTensor)
        return shard.full_tensor()

    def shard(self, name: str, part: Part) -> Shard:
        shape = self.optimizer.parameters[name].shape
        own = share(shape.numel(), self.place, self.shards, shape[1:].numel())
        return Shard(own.start, self.optimizer.held(name, part))

    def set_weights(self, source: Callable[[str], Tensor]) -> None:
        # A forward pass without a backward leaves gathered weights behind, which would be stale.
        for unit in self.module.modules():
            if isinstance(unit, FSDPModule):
                unit.reshard()
        for name in self.names:
            local(self.optimizer.tensor(name, "weight")).copy_(self._own(source(name)))

    def restore(self, source: Source, step: int) -> None:
        self.set_weights(lambda name: source(name, "weight"))
        self.optimizer.reset(step)
        for name in self.names:
            for part in MOMENTS:
                local(self.optimizer.tensor(name, part)).copy_(self._own(source(name, part)))

    def _own(self, whole: Tensor) -> Tensor:
        """This rank's rows. Of a tensor with few, the last ranks have none."""
        return whole[share(len(whole), self.place, self.shards)]


def _untied_embedding(module: nn.Module) -> list[nn.Module]:
    """As a unit of its own, it is whole for a moment, and not beside the head for a whole pass."""
    model = language_model(module)
    if model is None or (head := model.get_output_embeddings()) is None:
        return []
    table = model.get_input_embeddings()
    tied = {*table.parameters()} & {*head.parameters()}
    plain = isinstance(table, nn.Embedding) and not table.weight.requires_grad
    return [table] if plain and not tied else []


def _mesh(request: EngineRequest, world: World) -> DeviceMesh:
    topology = world.topology
    if request.shard_within_node and topology.nodes > 1:
        shape = (topology.nodes, topology.ranks_per_node)
        return init_device_mesh(world.device.type, shape, mesh_dim_names=("replicas", "shards"))
    return init_device_mesh(world.device.type, (world.size,), mesh_dim_names=("shards",))
