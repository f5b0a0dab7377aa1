"""The private fields of torch's modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor, nn


def bare_copy(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """With converted parameters and buffers, and with no hook and no forward but its class's.

    The same goes for its modules. All other attributes are shared with the original.
    """
    from torch import nn

    bare = object.__new__(type(module))
    nn.Module.__init__(bare)
    own = {*vars(bare), "forward"}
    vars(bare).update({key: value for key, value in vars(module).items() if key not in own})
    for field in ("_parameters", "_buffers"):
        held = getattr(module, field).items()
        getattr(bare, field).update({k: v if v is None else convert(v) for k, v in held})
    for key, child in module._modules.items():
        bare._modules[key] = child if child is None else bare_copy(child, convert)
    return bare
