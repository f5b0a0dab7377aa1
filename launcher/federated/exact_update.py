"""One layer's `D = sum(B_k @ A_k)`, in time that is linear in the terms and in bounded memory."""

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]
"""A and B, as (experts, rank, inputs) and (experts, outputs, rank)."""

_FOLDED_WIDTH = 128
"""Adding to the whole matrix goes through all of it, so narrow terms wait for each other."""


class ExactUpdate:
    """D is the product of the stacked factors until they outgrow it, and then a whole matrix.

    Work on the stack is quadratic in its width, but up to that size still the cheaper.
    """

    def __init__(self) -> None:
        self._pairs: list[Pair] = []
        self._width = 0
        self._dense: Tensor | None = None

    def add(self, a: Tensor, b: Tensor) -> None:
        self._pairs.append((a, b))
        (experts, rank, inputs), outputs = a.shape, b.shape[1]
        self._width += rank
        outgrown = self._width * (inputs + outputs) > inputs * outputs
        if outgrown and self._dense is None:
            self._dense = a.new_zeros(experts, outputs, inputs)
        if outgrown or self._width >= _FOLDED_WIDTH:
            self._fold()

    def singular(self, most: int) -> tuple[Tensor, Tensor]:
        """The largest singular values, and their right vectors as rows."""
        if (dense := self._fold()) is not None:
            _, values, right = torch.linalg.svd(dense, full_matrices=False)
            return values[:, :most], right[:, :most].clone()
        a, b = self._stack()
        basis, core_a = torch.linalg.qr(a.mT)
        core = torch.linalg.qr(b, mode="r").R @ core_a.mT
        _, values, right = torch.linalg.svd(core, full_matrices=False)
        return values[:, :most], right[:, :most] @ basis.mT

    def times(self, columns: Tensor) -> Tensor:
        if (dense := self._fold()) is not None:
            return dense @ columns
        a, b = self._stack()
        return b @ (a @ columns)

    def squared_norms(self, other: Pair) -> tuple[float, float]:
        """Frobenius', of D and of its difference from the other's product."""
        if (dense := self._fold()) is not None:
            difference = dense.baddbmm(other[1], other[0], alpha=-1)
            return float(dense.norm()) ** 2, float(difference.norm()) ** 2
        stack = self._stack()
        size = _inner(stack, stack)
        return size, max(size - 2 * _inner(stack, other) + _inner(other, other), 0)

    def _stack(self) -> Pair:
        if len(self._pairs) > 1:
            all_a, all_b = zip(*self._pairs, strict=True)
            self._pairs = [(torch.cat(all_a, 1), torch.cat(all_b, 2))]
        return self._pairs[0]

    def _fold(self) -> Tensor | None:
        """The whole matrix with every term in it, once there is one."""
        if self._dense is not None and self._pairs:
            a, b = self._stack()
            self._dense.baddbmm_(b, a)
            self._pairs, self._width = [], 0
        return self._dense


def _inner(first: Pair, second: Pair) -> float:
    """Frobenius' inner product of two `B @ A`, from their factors."""
    return float(((first[0] @ second[0].mT) * (first[1].mT @ second[1])).sum())
