"""DeepSpeed's private API. `optimizer` is always the ZeRO optimizer that `initialize` returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from launcher.compat.patching import replaced

if TYPE_CHECKING:
    from torch import Size, Tensor


def zero_config_class() -> Any:
    """The pydantic model of the section `zero_optimization`."""
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    return DeepSpeedZeroConfig


def forgo_shared_memory_op() -> None:
    """On a CPU, DeepSpeed would otherwise spend a minute compiling a shared-memory all-reduce."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def without_broadcasts() -> AbstractContextManager[None]:
    """DeepSpeed sends no weights from rank 0 while it sets a model up."""
    import deepspeed

    return replaced(deepspeed.comm, "broadcast", lambda *_, **__: None)


def install_linear(settings: dict[str, Any]) -> None:
    """Replace torch's linear for good. Its backward would keep every gathered weight alive."""
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path=settings):
        pass


@contextmanager
def gradients_kept_local(engine: Any, optimizer: Any, keep: bool) -> Iterator[None]:
    """The public `coalesce_grad_reduction` needs steps of one length."""
    with (
        replaced(engine, "inside_no_sync_ctxt", keep),
        replaced(optimizer, "_coalesce_grad_reduction", keep),
    ):
        yield


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def whole_shape(parameter: Tensor) -> Size:
    """Of any parameter. One that stage 3 has partitioned is empty."""
    return getattr(parameter, "ds_shape", parameter.shape)


def own_weight(parameter: Any) -> Tensor:
    """Stage 3: this rank's slice, flat and padded."""
    weight: Tensor = parameter.ds_tensor.detach()
    return weight


def own_gradient(optimizer: Any, parameter: Any) -> Tensor:
    """Stage 3: this rank's slice of the sum, to change. The public setter is lost under offload."""
    slices = optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
    gradient: Tensor = slices[parameter.ds_id]
    return gradient


def own_moment(optimizer: Any, parameter: Tensor, moment: str, rank: int) -> tuple[int, Tensor]:
    """Stages 1 and 2: where this rank's part of a parameter's moment begins, and that part.

    They lay a group's parameters end to end, and each rank has a range of that. The parameter's
    place is taken from its memory, so that this can check the getters that use DeepSpeed's map.
    """
    buffers = [flat.untyped_storage().data_ptr() for flat in optimizer.bit16_groups_flat]
    group = buffers.index(parameter.untyped_storage().data_ptr())
    own = optimizer.optimizer.state[optimizer.single_partition_of_fp32_groups[group]][moment]
    first = int(parameter.storage_offset()) - rank * len(own)
    return max(-first, 0), own[max(first, 0) : max(first + parameter.numel(), 0)]


def reset_adam(optimizer: Any, partitioned: bool, moments: Iterable[str], step: int) -> None:
    """Nothing public creates Adam's state or sets its step."""
    import torch

    if partitioned:
        flat_groups = optimizer.fp32_partitioned_groups_flat
    else:
        flat_groups = optimizer.single_partition_of_fp32_groups
    for flat in flat_groups:
        state = optimizer.optimizer.state[flat]
        state["step"] = torch.tensor(float(step), device=flat.device)
        for moment in moments:
            state.setdefault(moment, torch.zeros_like(flat))
    if not partitioned:
        optimizer._lazy_init_hp_params_optimizer_state()


def reduce_after_last_call(root: Any, leaves: list[Any]) -> None:
    """ZeRO-3 reduces a leaf's gradients after each of its calls, and fails if it has several.

    This must come before `deepspeed.initialize`, so that its backward hooks run first.
    """
    calls: Counter[Any] = Counter()
    waiting: Counter[Any] = Counter()

    def after_forward(*_: Any) -> None:  # Activation checkpointing makes further calls later.
        waiting.clear()
        waiting.update(calls)

    def after_backward(leaf: Any, *_: Any) -> None:
        waiting[leaf] -= 1
        for parameter in leaf.parameters():
            parameter.ds_grad_is_ready = waiting[leaf] <= 0

    root.register_forward_pre_hook(lambda *_: calls.clear())
    root.register_forward_hook(after_forward)
    for leaf in leaves:
        if any(parameter.requires_grad for parameter in leaf.parameters()):
            leaf.register_forward_pre_hook(lambda leaf, _: calls.update([leaf]))
            leaf.register_full_backward_hook(after_backward)
