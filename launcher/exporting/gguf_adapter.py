"""A LoRA as llama.cpp loads it.

The converter renames a model's weights, splits some and reorders the rows of others, in a way of
its own for each architecture. So each adapted weight is looked up in the converted base by the
content of its rows, and its B factor is given the same order.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
import xxhash
from torch import Tensor

from launcher.errors import InputError
from launcher.exporting.factors import FoldedFactors, rank_of
from launcher.exporting.reference import Reference
from launcher.models.base import load_base

_PREFIX = "base_model.model."
Stored = Callable[[], Tensor]


def adapted_weights(reference: Reference) -> dict[str, Stored]:
    """As the base's files have them."""
    trained = reference.trained
    base, weights = load_base(trained.config, trained.plan.model, torch.device("cpu"))
    modules = {name: base.get_submodule(name.removeprefix(_PREFIX)) for name in reference.factors}
    return {name: partial(weights.value, module.weight) for name, module in modules.items()}


def write(
    factors: dict[str, FoldedFactors], weights: dict[str, Stored], base: Path, file: Path
) -> None:
    reader = gguf.GGUFReader(base)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank_of(factors))  # The scale is alpha / rank.
    for name, (a, b) in factors.items():
        for converted, order in _places(name, weights[name]().float().numpy(force=True), reader):
            writer.add_tensor(f"{converted}.lora_a", a.numpy())
            writer.add_tensor(f"{converted}.lora_b", b[order].numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _places(
    name: str, weight: np.ndarray, reader: gguf.GGUFReader
) -> Iterator[tuple[str, list[int]]]:
    """The tensors that it became, each with the rows that it took."""
    rows: dict[int, deque[int]] = defaultdict(deque)
    for number, row in enumerate(_hashes(weight)):
        rows[row].append(number)
    layer = re.search(r"\.(\d+)\.", name)
    for tensor in reader.tensors:
        is_near = tensor.name.startswith(f"blk.{layer[1]}.") if layer else True
        if not (is_near and tensor.data.ndim == 2 and tensor.shape[0] == weight.shape[1]):
            continue
        if not rows.get(*_hashes(gguf.dequantize(tensor.data[:1], tensor.tensor_type))):
            continue
        own = _hashes(gguf.dequantize(tensor.data, tensor.tensor_type))
        if all(rows.get(row) for row in own):
            yield tensor.name, [rows[row].popleft() for row in own]
    if any(rows.values()):
        raise InputError(
            f"export: llama.cpp stores {name.removeprefix(_PREFIX)} in a form that its adapter "
            "cannot follow. Export the merged model, by leaving `adapter` out."
        )


def _hashes(matrix: np.ndarray) -> list[int]:
    return [xxhash.xxh3_64_intdigest(row.tobytes()) for row in matrix]
