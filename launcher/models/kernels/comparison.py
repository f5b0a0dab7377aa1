"""Comparing a kernel with the forward of a loaded module, on that module's device.

Both run on copies that have the module's weights, so no engine notices. Each module is judged by
itself, because over a model's depth the rounding of right kernels would hide a wrong one.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from launcher.compat.torch_modules import bare_copy
from launcher.models.kernels import compiler
from launcher.models.kernels.kernel import Kernel
from launcher.models.precision import rounding
from launcher.models.tensors import trainable
from launcher.models.trial import tensors_in

# How many times as far from float32 as the module's own a kernel's half precision may be.
_OVERALL = 1.5
_WITH_PRODUCTS = 3.0  # Libraries split the sums of matrix products differently for each shape.
_IN_SCALE = 0.75  # Rounding has no direction, so little of it can look like a factor.
_AT_ONE_PLACE = 6.0
_DRAWS = 3
"""A small module may miss narrowly by chance, and then gets other random values."""

_Results = dict[str, Tensor]


class Differs(Exception):
    """Its text says how."""


class _DiffersNarrowly(Differs):
    pass


def compare(kernel: Kernel, module: nn.Module, args: tuple[Any, ...], kwargs: Any) -> bool:
    """Whether the kernel takes this call. It raises `Differs`, or whatever the kernel raises.

    Call it where the module is called, with its weights gathered and under the run's autocast.
    """
    given = [one for one in tensors_in([args, kwargs]) if one.is_floating_point()]
    if not all(one.numel() for one in given):  # An expert to which no token was routed.
        return False
    held = [*given, *module.parameters()]
    if kernel.compare:
        return kernel.compare(module, held[0].device)
    device, plain = held[0].device.type, type(module).forward
    dtypes = {one.dtype for one in held if one.is_floating_point()}
    if torch.is_autocast_enabled(device):
        dtypes.add(torch.get_autocast_dtype(device))
    unit = max(torch.finfo(dtype).eps for dtype in dtypes)
    half = unit > torch.finfo(torch.float32).eps
    overall = _WITH_PRODUCTS if any(one.ndim > 1 for one in module.parameters()) else _OVERALL
    for training in (False, True):
        for seed in reversed(range(_DRAWS)):
            case = _Case(module, args, kwargs, device, training, seed)
            if (found := case.results(kernel.forward)) is None:
                return False
            exact = case.results(plain, in_float32=True) if half else None
            with suppress(*[_DiffersNarrowly] * bool(half and seed)):
                _judge(found, case.results(plain), exact, unit, overall)
                break
    if half and any(map(_is_quantized, module.modules())):
        return True
    # Half precision hides a small fault of the formula, and inputs of usual size an epsilon's.
    case = _Case(module, args, kwargs, device, training=True, size=1e-3)
    with compiler.as_written():
        found = case.results(kernel.forward, in_float32=True)
    if found is not None:
        _judge(found, case.results(plain, in_float32=True), None, unit, overall)
    return True


@dataclass(frozen=True)
class _Case:
    """A call like a real one, with random values. The few outliers of real ones would decide."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: str
    training: bool
    seed: int = 0
    size: float = 1.0

    def results(self, forward: Callable[..., Any], in_float32: bool = False) -> _Results | None:
        random = torch.Generator().manual_seed(self.seed)
        with self._apart(in_float32):
            module = self._copy(random, in_float32)
            leaves: dict[str, Tensor] = dict(trainable(module))
            inputs: list[Tensor] = []

            def like(real: Tensor) -> Tensor:
                values = _random_like(real, random) * self.size
                values = values.float() if in_float32 else values
                # Queries and keys have a gradient, but not their angles, nor a mask.
                if real.ndim >= (inputs or [real])[0].ndim and real.ndim:
                    inputs.append(values.requires_grad_())
                return values

            args, kwargs = _replaced((self.args, self.kwargs), like)
            leaves |= {f"input {number}": one for number, one in enumerate(inputs, 1)}
            torch.manual_seed(0)  # For dropout.
            if (returned := forward(module, *args, **kwargs)) is None:
                return None
            outputs = tensors_in(returned)
            results = {f"output {n}": one.detach() for n, one in enumerate(outputs, 1)}
            followed = [one for one in outputs if one.requires_grad]
            # These are the same in every dtype.
            directions = [_random_like(one, random, coarse=True) for one in followed]
            with torch.autocast(self.device, enabled=False):
                grads = torch.autograd.grad(
                    followed, list(leaves.values()), directions, materialize_grads=True
                )
        return results | {f"the gradient of {n}": g for n, g in zip(leaves, grads, strict=True)}

    @contextmanager
    def _apart(self, in_float32: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(torch.enable_grad())
            if in_float32:
                stack.enter_context(torch.autocast(self.device, enabled=False))
            yield

    def _copy(self, random: torch.Generator, in_float32: bool) -> nn.Module:
        def convert(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            values = tensor.detach()
            if tensor.requires_grad:  # A new LoRA's B is zero, which would hide the whole adapter.
                values = values + _random_like(values, random) / (*values.shape[1:], 16)[0] ** 0.5
            values = values.float() if in_float32 else values
            is_parameter = isinstance(tensor, nn.Parameter)
            return nn.Parameter(values, tensor.requires_grad) if is_parameter else values

        module = bare_copy(self.module, convert)
        for one in module.modules():
            # On a CPU, bitsandbytes would repack its weights for good in eval mode.
            one.training = self.training or _is_quantized(one)
            if in_float32 and hasattr(one, "compute_dtype"):
                vars(one)["compute_dtype"] = torch.float32
        return module


def _is_quantized(module: nn.Module) -> bool:
    return not all(one.is_floating_point() for one in module.parameters(recurse=False))


def _random_like(real: Tensor, random: torch.Generator, coarse: bool = False) -> Tensor:
    """With its strides too, unless its values share memory."""
    values = torch.randn(real.shape, generator=random, dtype=torch.float32, device="cpu")
    values = (values.bfloat16() if coarse else values).to(real.device, real.dtype)
    if 0 in real.stride():
        return values
    return values.new_empty_strided(real.shape, real.stride()).copy_(values)


def _replaced(value: Any, like: Callable[[Tensor], Tensor]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_replaced(part, like) for part in value)
    if type(value) is dict:
        return {key: _replaced(part, like) for key, part in value.items()}
    return like(value) if isinstance(value, Tensor) and value.is_floating_point() else value


def _judge(
    found: _Results, plain: _Results | None, exact: _Results | None, unit: float, overall: float
) -> None:
    """`plain` is the module's own in the same dtypes, and `exact` in float32, if those are not."""
    assert plain is not None
    if found.keys() != plain.keys():
        raise Differs("it returns another number of tensors")
    misses = []
    for name, theirs in plain.items():
        ours = found[name]
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise Differs(f"{name} is {_described(ours)}, and not {_described(theirs)}")
        finite = theirs.isfinite()  # float16 may overflow either way.
        ours, theirs, right = (
            one.float().where(finite, 0) for one in (ours, theirs, (exact or plain)[name])
        )
        error, usual = _relative(ours - right, right), _relative(theirs - right, right)
        limits = [rounding(torch.float32)] * 3
        if exact:
            whole, worst = max(usual[0], unit / 4), max(usual[1], unit / 2)
            scale = max(_IN_SCALE * whole, unit / 2)  # A constant may have been rounded.
            limits = [overall * whole, _AT_ONE_PLACE * worst, scale]
        for off, limit in zip(error, limits, strict=True):
            text = f"{name} is off by {off:.1e}, where rounding explains {limit:.1e}"
            if not off <= 2 * limit:
                raise Differs(text)
            misses += [text] * (off > limit)
    if misses:
        raise _DiffersNarrowly(misses[0])


def _relative(error: Tensor, right: Tensor) -> list[float]:
    """Its norm, its largest value, and the part of it that is a wrong factor."""
    size, largest = (right.norm(order).clamp(min=1e-18) for order in (2, torch.inf))
    along = (error * (right / size)).sum().abs()
    return torch.stack(
        [error.norm() / size, error.norm(torch.inf) / largest, along / size]
    ).tolist()


def _described(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {tuple(tensor.shape)}"
