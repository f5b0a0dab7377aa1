"""How much memory a merge job asks for. Worked out from file headers, without torch."""

import math
import re
from collections import Counter
from pathlib import Path

from launcher.artifacts import quantization
from launcher.artifacts.files import read_settings, weight_files
from launcher.artifacts.header import entries
from launcher.config.merge import MergeConfig

ALWAYS_COMPARED = 10**9
"""Up to this many parameters, logits are compared with plain PEFT's without being asked."""
_LIBRARIES = 2 * 1024**3
_WORKING_COPIES = 6
"""Float32 copies of one tensor, where PEFT needs it whole: DoRA, rotations and experts."""


def memory_needed(base: Path, options: MergeConfig, *, whole: bool = False) -> int:
    """Bytes. `whole` is for adapters that cannot stream."""
    parameters, largest = _sizes(base)
    needed = _LIBRARIES + 4 * _WORKING_COPIES * largest
    if whole:
        return needed + 10 * parameters
    if options.compare or parameters <= ALWAYS_COMPARED:
        # The model in float32, beside its mapped files or what was dequantized from them.
        return needed + (10 if quantization.stored_as(base) else 6) * parameters
    return needed


def _sizes(base: Path) -> tuple[int, int]:
    """The number of parameters, and of those in the largest tensor as transformers holds it."""
    files = weight_files(base)
    if files[0].suffix != ".safetensors":
        # Only torch reads these. Assume 16 bits each, and that the embedding is the largest.
        parameters = sum(file.stat().st_size for file in files) // 2
        config = read_settings(base)
        embedding = config.get("vocab_size", 0) * config.get("hidden_size", 0)
        return parameters, max(embedding, parameters // 50)
    shapes = {key: entry.shape for file in files for key, entry in entries(file).items()}
    if found := quantization.layout(base):
        shapes = {key: one.shape for key, one in (found.plain | found.quantized).items()}
    sizes: Counter[str] = Counter()
    for key, shape in shapes.items():
        # A layer's experts are stored apart, and fused on loading.
        sizes[re.sub(r"(?<=experts)\..*", "", key)] += math.prod(shape)
    return sizes.total(), max(sizes.values(), default=0)
