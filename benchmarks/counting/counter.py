"""Runs torch code on hollow tensors as it would run on an H100, and lists its kernels."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from benchmarks.counting import inductor
from benchmarks.counting.launches import Launch, product
from launcher.compat import torch_dispatch
from launcher.compat.patching import replaced
from launcher.models.hollow import HollowRun
from launcher.models.kernels import compiler

_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
_LOOKUPS = {"gather", "embedding", "index", "index_select"}
_SCATTERS = {"scatter_", "scatter_add_", "index_add_", "index_copy_", "index_put_"}
_OVERWRITES = {"copy_", "fill_", "zero_", "bernoulli_", "uniform_", "random_"}
_NO_KERNEL = ("empty", "new_empty", "lift_fresh", "_local_scalar_dense", "set_", "resize_")
_ATTENTION = {"flash": (2, 5), "flex": (2, 7)}
"""Matrix products, forward and backward. The backward pass makes the scores again."""
_ANY_LAYOUT: set[Callable[..., Any]] = set()


def always_compiled(function: Callable[..., Any]) -> Any:
    """For a rival's kernel, which does not have the launcher's limits on its tensors' layouts."""
    _ANY_LAYOUT.add(function)
    return compiler.compiled(function)


class KernelCount(HollowRun):
    """Outside a compiled function, each of torch's operations is one kernel."""

    def __init__(self, pairs: float = 0) -> None:
        """`pairs` of a query and a key are scored by each head in a call of flash attention."""
        super().__init__()
        self.pairs = pairs
        self.launches: list[Launch] = []
        self._listing = True

    @contextmanager
    def counting(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(replaced(functional, "dropout", _dropout_as_on_cuda))
            stack.enter_context(replaced(torch.cuda, "get_device_capability", lambda _=0: (9, 0)))
            stack.enter_context(_is_cuda(True))
            stack.callback(compiler.turn, compiler.is_on())
            compiler.turn(True)
            stack.enter_context(compiler.run_by(self._compiled))
            stack.enter_context(self.running())
            yield

    def _compiled(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        # Within another, it is a part of that graph. Some layouts are never compiled.
        fuses = function in _ANY_LAYOUT or all(map(compiler._is_regular, arguments))
        if not (self._listing and fuses):
            return function(*arguments)
        self._listing = False
        try:
            with _is_cuda(False), compiler.run_by(lambda inner, given: inner(*given)):
                self.launches += inductor.launches(function, arguments)
            return function(*arguments)
        finally:
            self._listing = True

    def _run(self, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = super()._run(operation, *args, **kwargs)
        if self._listing and not torch_dispatch.only_makes_a_view(operation):
            name = operation.name().split("::")[1].split(".")[0]
            given = _tensors((args, {key: one for key, one in kwargs.items() if key != "out"}))
            made = _tensors((outputs, kwargs.get("out") if outputs is None else None))
            if made and not name.startswith(_NO_KERNEL):
                self.launches += self._kernels(name, given, made, args)
        return outputs

    def _kernels(
        self, name: str, given: list[Tensor], made: list[Tensor], args: Any
    ) -> list[Launch]:
        read, written = _bytes(given), _bytes(made)
        if name in _PRODUCTS:
            left, right = given[-2:]
            batch = prod(left.shape[:-2])
            return [product(name, read + written, *left.shape[-2:], right.shape[-1], batch)]
        if products := _ATTENTION.get(name.strip("_").split("_")[0]):
            flops = 2 * products["backward" in name] * self.pairs * prod(given[0].shape[-2:])
            return [Launch(name, "attention", read + written, flops)]
        if name == "gemm_4bit":
            return _four_bit_product(given, made[0], args[2])
        if name.startswith("dequantize"):
            return [Launch(name, "dequantize", read + written)]
        if re.search("attention|attn|blockwise|mm|convolution", name):
            raise NotImplementedError(f"the FLOPs of {name} are not known")
        if name in _LOOKUPS:
            read = written
        elif name in _SCATTERS:
            written = _bytes(given[-1:])
            read = 2 * written
        elif name in _OVERWRITES or name.endswith("_like") or name.startswith("new_"):
            read = _bytes(given[1:])
        elif name.startswith("nll_loss"):  # Of the log-probabilities, it reads one in each row.
            read = _bytes([one for one in given if one.ndim < 2])
        return [Launch(name, "elementwise", read + written)]


def _four_bit_product(given: list[Tensor], made: Tensor, shape: list[int]) -> list[Launch]:
    """For more than 1,536 rows, bitsandbytes' CUDA code dequantizes and then multiplies."""
    rows, codes = given[:2]
    weight, scales = prod(shape) * rows.itemsize, prod(shape) // 64
    return [
        Launch("dequantize_blockwise", "dequantize", scales * (1 + 4)),
        Launch("add_", "elementwise", scales * (4 + 4)),
        Launch("dequantize_4bit", "dequantize", codes.nbytes + 4 * scales + weight),
        product("mm", _bytes([rows, made]) + weight, prod(rows.shape[:-1]), shape[1], shape[0]),
    ]


def _tensors(values: object) -> list[Tensor]:
    return [one for one in tree_leaves(values) if isinstance(one, Tensor)]


def _bytes(tensors: list[Tensor]) -> int:
    """A broadcast value counts once, and so does a tensor that is given twice."""
    return sum(
        one.itemsize * prod(n for n, step in zip(one.shape, one.stride(), strict=True) if step)
        for one in {id(one): one for one in tensors}.values()
    )


def _is_cuda(answer: bool) -> Any:
    return replaced(Tensor, "is_cuda", property(lambda _: True) if answer else _OWN_IS_CUDA)


_OWN_IS_CUDA = Tensor.is_cuda


def _dropout_as_on_cuda(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """One kernel and a mask of bytes. A CPU would take three kernels and a mask of floats."""
    return torch.native_dropout(input, p, True)[0] if training and p else input
