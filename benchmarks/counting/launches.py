"""The cost model: a kernel takes as long as its bytes or its FLOPs need, whichever is longer."""

from dataclasses import dataclass
from typing import Literal

MATMUL_FLOPS, ATTENTION_FLOPS, BYTES_PER_SECOND = 700e12, 300e12, 2.7e12
"""About the best that an H100 sustains in bfloat16. No kernel is taken to fall short of them."""
SHORTEST_SECONDS = 2.5e-6
_LOW_RANK = 64

Kind = Literal["matmul", "lora", "attention", "dequantize", "elementwise"]


@dataclass(frozen=True)
class Launch:
    name: str
    kind: Kind
    moved: int
    """Bytes read and written. What a kernel reads twice counts once, as if from the cache."""
    flops: float = 0

    @property
    def seconds(self) -> float:
        rate = ATTENTION_FLOPS if self.kind == "attention" else MATMUL_FLOPS
        return max(self.moved / BYTES_PER_SECOND, self.flops / rate, SHORTEST_SECONDS)


def product(name: str, moved: int, rows: int, inner: int, columns: int, batch: int = 1) -> Launch:
    kind: Kind = "lora" if min(rows, inner, columns) <= _LOW_RANK else "matmul"
    return Launch(name, kind, moved, 2 * batch * rows * inner * columns)
