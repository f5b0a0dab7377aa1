"""torch's private API."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING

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


def file_offset(tensor: Tensor) -> int:
    """Where the values begin of a tensor that `torch.load` put on the meta device."""
    start = tensor.untyped_storage()._checkpoint_offset
    assert start is not None
    return start + int(tensor.storage_offset()) * tensor.itemsize
