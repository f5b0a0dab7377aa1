"""torch's private API for seeing each operation, of the backward pass too."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


def intercepting(run: Callable[..., Any]) -> AbstractContextManager[object]:
    """In the block, `run(operation, *args, **kwargs)` stands in for each of torch's kernels."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return run(func, *args, **(kwargs or {}))

    return Mode()


def only_makes_a_view(operation: Any) -> bool:
    """Whether it neither reads nor writes a tensor's values."""
    import torch

    unmarked = operation is torch.ops.aten._unsafe_view.default
    return unmarked or operation.is_view or torch.Tag.inplace_view in operation.tags


def writes_to_an_argument(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def is_grouped_product(operation: Any) -> bool:
    """Its meta kernel refuses dtypes and strides that its real kernels take."""
    import torch

    return operation is torch.ops.aten._grouped_mm.default
