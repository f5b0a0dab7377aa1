"""What rounding to the output's dtype takes from the update."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from launcher.errors import InputError
from launcher.merging.inputs import DIVERGED
from launcher.merging.report import Survival
from launcher.merging.tensors import Buffers


@dataclass
class Sums:
    """Inner products of one tensor's update `u` and its rounding error `e`."""

    key: str
    uu: float = 0.0
    ue: float = 0.0
    ee: float = 0.0

    def add(
        self,
        before: torch.Tensor,
        exact: torch.Tensor,
        rounded: torch.Tensor,
        buffers: Buffers,
    ) -> None:
        """If `before` lies in these `buffers`, the update takes its place."""
        update = torch.sub(exact, before, out=buffers.get("base", exact.shape)).view(-1)
        self.uu += float(update @ update)
        if not math.isfinite(self.uu):
            raise InputError(f"{self.key} would hold NaN or infinity. {DIVERGED}")
        if rounded.dtype != exact.dtype:
            error = buffers.get("error", exact.shape).copy_(rounded).sub_(exact).view(-1)
            self.ue += float(update @ error)
            self.ee += float(error @ error)
            if not math.isfinite(self.ee):
                require_range(self.key, exact, rounded)


def require_range(key: str, exact: torch.Tensor, rounded: torch.Tensor) -> None:
    if not rounded.isfinite().equal(exact.isfinite()):
        raise InputError(
            f"{key} has values too large for float16. Use --dtype bfloat16 or float32."
        )


def survival(changed: list[Sums]) -> Survival:
    """Each tensor counts alike, or one replaced head would hide the loss of all small updates."""
    kept = {sums.key: 1 + sums.ue / sums.uu for sums in changed}
    errors = [math.sqrt(sums.ee / sums.uu) for sums in changed]
    worst = min(kept, key=kept.__getitem__)
    return Survival(
        kept=sum(kept.values()) / len(kept),
        error=sum(errors) / len(errors),
        worst_tensor=worst,
        worst_kept=kept[worst],
    )


def warnings(survival: Survival, dtype: str) -> Iterator[str]:
    if survival.is_poor:
        finer = ", or --dtype float16 at the same size" if dtype == "bfloat16" else ""
        yield (
            f"The update is small beside the steps of {dtype}: rounding kept {survival.figures()}. "
            f"Merge with --dtype float32{finer} (merge.dtype in a run), and load it in that dtype; "
            "or serve the adapter unmerged."
        )
