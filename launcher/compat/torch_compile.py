"""The private API of torch's compiler."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def mark_rows_dynamic(tensor: Tensor) -> None:
    """What is compiled for this tensor is to hold for any size of its first dimension."""
    from torch._dynamo import mark_dynamic

    mark_dynamic(tensor, 0)


def without_compile_workers() -> AbstractContextManager[Any]:
    """Inductor would start a process for each core of the node, up to 32, in every rank."""
    from torch._inductor import config

    patched: AbstractContextManager[Any] = config.patch(compile_threads=1)
    return patched
