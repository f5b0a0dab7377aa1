"""Comparing another way to compute a module with its own forward, on a small stand-in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from launcher.compat.deepspeed import whole_shape

_CASES = [(1.0, True), (1e-3, True), (1e3, True), (1e3, False)]
"""The inputs' size, and the training mode. Small inputs show an epsilon, and large ones a clamp."""


@contextmanager
def isolated() -> Iterator[None]:
    """On the CPU, with gradients and with random numbers of its own, whatever the caller is in."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        torch.default_generator.manual_seed(0)  # torch.manual_seed would also seed the GPUs.
        yield


def stand_in(module: nn.Module, **parts: Any) -> nn.Module:
    """Of the same class and with the same settings, but with `parts` for its modules and tensors.

    Any other module or tensor becomes an object that cannot be used, so a forward that needs it
    fails. Nothing is copied, and no weight is read.
    """
    small = object.__new__(type(module))
    nn.Module.__init__(small)
    settings, held = _contents(module)
    for key, value in (settings | {key: object() for key in held} | parts).items():
        setattr(small, key, value)
    return small


def shrunken(module: nn.Module) -> nn.Module:
    """A stand-in with small, random and frozen parameters, in its own modules too.

    In shapes and in settings, equal sizes stay equal, and one that was twice another stays so.
    """
    sizes = {1: 1}
    unrelated = count(8, 8)  # Kernels want aligned rows.
    for size in sorted({size for one in module.parameters() for size in whole_shape(one)} - {1}):
        doubled = size > 2 and size % 2 == 0 and size // 2 in sizes
        sizes[size] = 2 * sizes[size // 2] if doubled else next(unrelated)

    def shrink(one: nn.Module) -> nn.Module:
        settings, _ = _contents(one)
        parts: dict[str, Any] = {k: sizes.get(v, v) for k, v in settings.items() if type(v) is int}
        parts |= {key: shrink(child) for key, child in one.named_children()}
        for key, parameter in one.named_parameters(recurse=False):
            shape = [sizes[size] for size in whole_shape(parameter)]
            values = torch.randn(shape, dtype=torch.float32) / max(shape, default=1) ** 0.5
            parts[key] = nn.Parameter(values, requires_grad=False)
        return stand_in(one, **parts)

    return shrink(module)


def _contents(module: nn.Module) -> tuple[dict[str, Any], list[str]]:
    """Its plain attributes, and the names of its modules and tensors."""
    common = {*vars(nn.Module()), "forward"}
    own = {key: value for key, value in vars(module).items() if key not in common}
    tensors = {key: own.pop(key) for key in list(own) if isinstance(own[key], Tensor)}
    held = chain(
        module.named_children(),
        module.named_parameters(recurse=False),
        module.named_buffers(recurse=False),
        tensors.items(),
    )
    return own, [key for key, _ in held]


def once_per_kind(trial: Callable[..., bool]) -> Callable[..., bool]:
    """Modules with the same code and settings share a verdict. A deep model would take seconds."""
    verdicts: dict[object, bool] = {}

    @wraps(trial)
    def cached(module: nn.Module, *details: object) -> bool:
        settings, held = _contents(module)
        values = [vars(v) if isinstance(v, PreTrainedConfig) else v for v in settings.values()]
        kind = type(module), type(module).forward, repr([list(settings), values, held, details])
        if kind not in verdicts:
            with isolated():
                verdicts[kind] = trial(module, *details)
        return verdicts[kind]

    return cached


def agree(
    other: Callable[[Any, Tensor], Tensor | None],
    module: nn.Module,
    shape: Sequence[int],
    dtype: torch.dtype,
    tolerance: float = 1e-5,
) -> bool:
    """Whether `other` gives the outputs and gradients of the module's class, to a relative error.

    `shape` is that of one token's input. Call it `isolated`.
    """
    trained = [one for one in module.parameters() if one.requires_grad]
    for size, module.training in _CASES:
        inputs = (torch.randn(2, 3, *shape) * size).to(dtype).requires_grad_()
        try:
            found, expected = (
                _outputs_and_gradients(forward(module, inputs.clone()), [inputs, *trained])
                for forward in (other, type(module).forward)
            )
        except Exception:  # A model's own code may raise anything, if it is not what it looks like.
            return False
        if not all(_close(*pair, tolerance) for pair in zip(found, expected, strict=True)):
            return False
    return True


def _outputs_and_gradients(outputs: Any, leaves: list[Tensor]) -> list[Tensor]:
    direction = torch.arange(outputs.numel()).sin().view(outputs.shape).to(outputs.dtype)
    return [outputs.detach(), *torch.autograd.grad(outputs, leaves, direction)]


def _close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(torch.dist(found.double(), expected.double()) <= tolerance * found.double().norm())


def tensors_in(value: Any) -> list[Tensor]:
    """Those in any nest of tuples, lists and dicts."""
    if isinstance(value, tuple | list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []
