"""The peak memory of one long row on a CPU, with and without the measures for long rows.

python -m benchmarks.long_context [--tokens N]

The model is random, with the proportions of Llama 3.1 8B at a sixteenth of its width and a quarter
of its depth. Its attention has a window, which saves time and no memory. The peak is the kernel's
figure for the run's largest process, taken from outside.

Offloading cannot show here, because on a CPU the activations are in host memory already.
`python -m benchmarks.sizing` counts what it saves on a GPU.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import memory, turns

MODEL = {
    **{"vocab_size": 8192, "hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 8},
    **{"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 128},
    "max_position_embeddings": 2**20,
}
CASES = {
    "None": "engine.activation_checkpointing=false",
    "Activation checkpointing": "engine.activation_checkpointing=true engine.tiled_mlp=false",
    "That and tiled MLPs": "engine.activation_checkpointing=true engine.tiled_mlp=true",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768, help="the length of the row")
    tokens = parser.parse_args().tokens
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    row = ["train.steps=1", "train.batch_size=1", f"data.max_length={tokens}"]
    results = []

    def lines(model: Path) -> Iterator[list[str]]:
        for name, overrides in CASES.items():
            with tempfile.TemporaryDirectory() as folder:
                estimate, peak, _ = memory.estimated_and_measured(
                    model, row + overrides.split(), Path(folder), (1, 12, tokens - 16)
                )
                written = (Path(folder) / "run" / "metrics.jsonl").read_text().splitlines()
            step = next(line for line in map(json.loads, written) if "loss" in line)
            results.append((peak, step["loss"], step["grad_norm"]))
            sizes = (f"{size >> 20:,}" for size in (peak, estimate))
            share = f"{peak / results[0][0]:.2f}"
            yield [name, *sizes, share, f"{step['loss']:.5f}", f"{step['grad_norm']:.5g}"]

    with tempfile.TemporaryDirectory() as models:
        turns.in_own_process(partial(memory.write_models, {"mistral": MODEL}), Path(models))
        header = ["Measures", "Peak, MiB", "Estimated, MiB", "Ratio", "Loss", "Gradient norm"]
        turns.print_table(header, lines(Path(models) / "mistral"))
    pairs = (pair for one in results for pair in zip(one[1:], results[0][1:], strict=True))
    sys.exit(not all(math.isclose(*pair, rel_tol=1e-3) for pair in pairs))


if __name__ == "__main__":
    main()
