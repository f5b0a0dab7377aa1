"""torch's private API, and what differs between the releases that sites offer."""

from __future__ import annotations

import io
from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.compat.patching import assign

if TYPE_CHECKING:
    from torch import Tensor, nn


def has_hooks(module: nn.Module) -> bool:
    """Whether calling this module does more than its `forward`."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def multiply_all(tensors: list[Tensor], factor: float) -> None:
    """In place, and on a GPU with one kernel."""
    import torch

    torch._foreach_mul_(tensors, factor)


def hide_from_ddp(module: nn.Module, names: list[str]) -> None:
    """DDP will neither broadcast nor reduce these parameters and buffers."""
    from torch.nn.parallel import DistributedDataParallel

    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)


def set_default_timeout(timeout: timedelta) -> None:
    """For every process group that is made without one."""
    from torch.distributed import distributed_c10d

    assign(distributed_c10d, "default_pg_timeout", timeout)
    assign(distributed_c10d, "default_pg_nccl_timeout", timeout)


def load_without_values(path: Path) -> Any:
    """What `torch.save` wrote, with a dict's tensors on the meta device, for `file_offset`."""
    import torch

    if _meta_tensors_have_offsets():
        return torch.load(path, map_location="meta", weights_only=True)
    from torch._subclasses.fake_tensor import FakeTensorMode

    def on_meta(fake: Tensor) -> Tensor:
        place = fake.untyped_storage(), fake.storage_offset(), fake.shape, fake.stride()
        return torch.empty(0, dtype=fake.dtype, device="meta").set_(*place)

    with FakeTensorMode():
        state = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(state, dict):
        return state
    return {key: on_meta(one) if torch.is_tensor(one) else one for key, one in state.items()}


@cache
def _meta_tensors_have_offsets() -> bool:
    """In older releases only fake tensors do."""
    import torch

    file = io.BytesIO()
    torch.save(torch.ones(1), file)
    file.seek(0)
    loaded = torch.load(file, map_location="meta", weights_only=True)
    return loaded.untyped_storage()._checkpoint_offset is not None


def file_offset(tensor: Tensor) -> int:
    """Where the values begin of a tensor from `load_without_values`."""
    start = tensor.untyped_storage()._checkpoint_offset
    assert start is not None
    return start + int(tensor.storage_offset()) * tensor.itemsize


def let_vary(tensor: Tensor, *dimensions: int) -> None:
    """`torch.compile` is to make one graph for all sizes of these dimensions."""
    import torch._dynamo

    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def has_grouped_mm() -> bool:
    """It came with 2.10."""
    from torch.nn import functional

    return hasattr(functional, "grouped_mm")


def exchange_unused_gradients(module: Any) -> None:
    """FSDP is to send zeros for the parameters that a rank's backward pass did not reach."""
    from torch.distributed.fsdp import FSDPModule

    if hasattr(module, "set_reduce_scatter_unused_params"):  # It came with 2.13.
        module.set_reduce_scatter_unused_params(True)
        return
    for state in (one._get_fsdp_state() for one in module.modules() if isinstance(one, FSDPModule)):
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
            assign(group, "post_backward", partial(_fill_and_reduce, group, group.post_backward))


def _fill_and_reduce(group: Any, post_backward: Callable[..., None], *unused: Any) -> None:
    """The zeros are made just before the unit's exchange, so only one unit's exist at a time."""
    import torch

    for parameter in group.fsdp_params if group.reduce_grads else []:
        whole = getattr(parameter, "_unsharded_param", None)
        if whole is None or not whole.requires_grad:
            continue
        if whole.grad is None and parameter.unsharded_accumulated_grad is None:
            whole.grad = torch.zeros_like(whole)
    post_backward(*unused)
