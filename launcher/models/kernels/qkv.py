"""Attention's query, key and value projections as one, since they are given the same input.

transformers has no module for this. A `Qkv` stands for the three: the one that is called first has
it compute all outputs, and the others take theirs from it.
"""

import inspect
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from launcher.compat.peft import Operands
from launcher.models.kernels.kernel import Kernel
from launcher.models.kernels.lora import (
    go_together,
    is_fused_lora,
    known_operands,
    operands_of,
    project,
)

_CALL = re.compile(r"self\.([qkv]_proj|query|key|value)\((\w+)\)")


class Qkv(nn.Module):
    def __init__(self, linears: Sequence[nn.Module]) -> None:
        super().__init__()
        self.linears = nn.ModuleList(linears)

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(type(linear).forward(linear, inputs) for linear in self.linears)


def qkv_of(module: nn.Module) -> Qkv | None:
    """If this is an attention module with several projections that have a plain LoRA."""
    children = dict(module.named_children())
    if not children.keys() & {"v_proj", "value"} or getattr(module, "is_kv_shared_layer", False):
        return None
    named = [children[name] for name in _on_one_input(type(module).forward) if name in children]
    linears = [one for one in named if "forward" not in vars(one) and is_fused_lora(one)]
    return Qkv(linears) if len(linears) > 1 else None


@cache
def _on_one_input(forward: Callable[..., Any]) -> list[str]:
    """In the order of their calls. A wrong guess would cost time, and change no result."""
    try:
        calls = _CALL.findall(inspect.getsource(forward))
    except (OSError, TypeError):
        return []
    given = {name: {argument for own, argument in calls if own == name} for name, _ in calls}
    return list(given) if len(set().union(*given.values())) == 1 else []


def share(qkv: Qkv) -> None:
    waiting: dict[int, tuple[Tensor, Tensor]] = {}
    for number, linear in enumerate(qkv.linears):
        linear.forward = partial(_output, qkv, waiting, number)


def _output(
    qkv: Qkv, waiting: dict[int, tuple[Tensor, Tensor]], number: int, /, *args: Any, **kwargs: Any
) -> Any:
    """`waiting` has the input and the output of each linear that has not been called yet."""
    inputs, outputs = waiting.pop(number, (None, None))
    if len(args) == 1 and not kwargs:
        if number == 0:
            first, *others = qkv.forward(args[0])
            waiting.update(enumerate(((args[0], own) for own in others), 1))
            return first
        if args[0] is inputs:
            return outputs
    linear = qkv.linears[number]
    return type(linear).forward(linear, *args, **kwargs)


def _takes(module: nn.Module) -> bool:
    return isinstance(module, Qkv) and _operands(module, known_operands) is not None


def _operands(module: Qkv, read: Callable[[nn.Module], Operands | None]) -> list[Operands] | None:
    linears = [operands for linear in module.linears if (operands := read(linear))]
    return linears if len(linears) == len(module.linears) and go_together(linears) else None


def _qkv(module: Qkv, inputs: Tensor) -> tuple[Tensor, ...] | None:
    linears = _operands(module, operands_of)
    return None if linears is None else tuple(project(linears, inputs))


QKV = Kernel("lora", _takes, _qkv)
