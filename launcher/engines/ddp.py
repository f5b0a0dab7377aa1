"""A whole model on every rank, through accelerate. Only gradients are exchanged."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.autograd import Function
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from launcher.compat.torch import hide_from_ddp
from launcher.config.schema import TrainConfig
from launcher.distributed.world import World
from launcher.engines.engine import (
    MOMENTS,
    Part,
    ProximalTerm,
    Shard,
    Source,
    move_buffers,
)
from launcher.engines.optimizer import Optimizer
from launcher.errors import RunError
from launcher.models.weights import Weights


class Ddp:
    def __init__(
        self, module: nn.Module, weights: Weights, train: TrainConfig, world: World
    ) -> None:
        for parameter in module.parameters():
            weights.place(parameter, world.device)
        move_buffers(module, world.device)
        self.ranks = world.size
        self.optimizer = Optimizer(module, train, world, replicas=world.size)
        self.names, self.shards_model = [*self.optimizer.parameters], False
        self.wrapped = module if world.size == 1 else _replicate(module, world)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        output: Tensor = self.wrapped(*args, **kwargs)
        return output

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        if isinstance(self.wrapped, DistributedDataParallel) and not last:
            return self.wrapped.no_sync()
        return nullcontext()

    def backward(self, loss: Tensor, scale: float) -> None:
        if getattr(self.wrapped, "require_backward_grad_sync", False):
            loss = _Reaching.apply(loss, *self.optimizer.parameters.values())
        (loss * (scale * self.ranks)).backward()  # DDP averages.

    def add_proximal_gradient(self, proximal: ProximalTerm, scale: float) -> None:
        for name, weight in proximal.weights.items():
            self.optimizer.add_proximal_gradient(name, weight, proximal.strength * scale)

    def step(self, learning_rate: float, scale: float) -> float:
        return self.optimizer.step(learning_rate, scale)

    def read(self, name: str, part: Part) -> Tensor:
        return self.optimizer.tensor(name, part)

    def shard(self, name: str, part: Part) -> Shard:
        return Shard(0, self.optimizer.held(name, part))

    def set_weights(self, source: Callable[[str], Tensor]) -> None:
        for name in self.names:
            self.optimizer.tensor(name, "weight").copy_(source(name))

    def restore(self, source: Source, step: int) -> None:
        self.optimizer.reset(step)
        self.set_weights(lambda name: source(name, "weight"))
        for name in self.names:
            for part in MOMENTS:
                self.optimizer.tensor(name, part).copy_(source(name, part))


class _Reaching(Function):
    """Leads the backward pass to every parameter, also to those that this rank's tokens missed.

    DDP waits for them all, and takes no gradient for zeros. So nothing has to be computed.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        return loss.view_as(loss)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


def _replicate(module: nn.Module, world: World) -> nn.Module:
    # Under `accelerate launch`, these would switch on a precision or an engine of their own.
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]
    # Every rank has read the base itself; DDP would send all of it from rank 0 once more.
    untrained = [name for name, one in module.named_parameters() if not one.requires_grad]
    untrained += [name for name, _ in module.named_buffers()]
    hide_from_ddp(module, untrained)
    options = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    accelerator = Accelerator(cpu=world.device.type == "cpu", kwargs_handlers=[options])
    wrapped = accelerator.prepare_model(module, device_placement=False)
    if (
        not isinstance(wrapped, DistributedDataParallel)
        or accelerator.device.type != world.device.type
    ):
        raise RunError(
            f"accelerate did not join the {world.size} ranks on {world.device.type}: it chose "
            f"{accelerator.distributed_type.value} on {accelerator.device}. Try engine.type=fsdp."
        )
    if world.device.type == "cpu" and min(world.topology.nodes, world.topology.ranks_per_node) > 1:
        wrapped.register_comm_hook(None, _node_by_node(world))
    return wrapped


def _node_by_node(world: World) -> Callable[[None, dist.GradBucket], Future[Tensor]]:
    """NCCL knows the nodes. gloo's ring would carry nearly twice the gradients between them."""
    size = world.topology.ranks_per_node
    node, _ = dist.new_subgroups_by_enumeration(
        [list(range(first, first + size)) for first in range(0, world.size, size)]
    )
    leaders = dist.new_group(list(range(0, world.size, size)))

    def average(state: None, bucket: dist.GradBucket) -> Future[Tensor]:
        gradients = bucket.buffer().div_(world.size)
        dist.reduce(gradients, group=node, group_dst=0)
        if world.rank % size == 0:
            dist.all_reduce(gradients, group=leaders)
        dist.broadcast(gradients, group=node, group_src=0)
        done: Future[Tensor] = Future()
        done.set_result(gradients)
        return done

    return average
