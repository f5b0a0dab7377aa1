"""What sharding costs and saves, on this machine's CPU.

python -m benchmarks.engines speed DATA [--ranks N]     tokens per second beside DDP's
python -m benchmarks.engines memory [--ranks N ...]     a rank's peak, on a random 1.1B model
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import turns
from benchmarks.turns import MIB, spread

SHARDED = ("fsdp", "zero3")
BILLION = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 49152,
}


def speed(options: argparse.Namespace, folder: Path) -> None:
    config = turns.write_config(
        folder, options.model, options.data, batch_size=options.batch_size, steps=1 + options.steps
    )
    ranks = f"engine.ranks_per_node={options.ranks}"
    trainers = {
        engine: turns.launcher(config, folder / engine, [ranks, f"engine.type={engine}"])
        for engine in ("ddp", *SHARDED)
    }
    peaks = turns.alternate(trainers, range(1, options.steps + 2))
    tokens = [line["tokens"] for line in trainers["ddp"].steps()[1:]]
    rates = {engine: np.divide(tokens, one.seconds[1:]) for engine, one in trainers.items()}
    turns.print_table(
        ["Engine", "Tokens/s", "Of DDP's, %", "Peak MiB of a rank", "Seconds to step 1"],
        (
            [
                f"`{engine}`",
                spread(rates[engine]),
                spread(100 * rates[engine] / rates["ddp"]) if engine in SHARDED else "",
                f"{peaks[engine] / MIB:,.0f}",
                f"{trainers[engine].seconds[0]:.0f}",
            ]
            for engine in trainers
        ),
    )
    turns.require_agreement(turns.largest_gap(trainers.values()))


def memory(options: argparse.Namespace, folder: Path) -> None:
    """Short rows, so that the weights and their loading are what is measured."""
    model = options.model or turns.in_own_process(_random_model, folder / "model")
    rows = ({"text": f"Counting goes on: {n}, {n + 1}, {n + 2}."} for n in range(8))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    # DeepSpeed fetches ahead only from the third step on.
    config = turns.write_config(folder, str(model), folder / "rows.jsonl", batch_size=4, steps=3)
    trainers, peaks = {}, {}
    for engine, ranks in [("ddp", 1), *((e, ranks) for e in SHARDED for ranks in options.ranks)]:
        name, topology = (
            f"{engine}-{ranks}",
            [f"engine.type={engine}", f"engine.ranks_per_node={ranks}"],
        )
        trainers[name] = turns.launcher(config, folder / name, topology)
        peaks[name] = trainers[name].finish()
        print(f"{name}: {peaks[name] / MIB:,.0f} MiB", flush=True)
    turns.require_agreement(turns.largest_gap(trainers.values()))


def _random_model(folder: Path) -> Path:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**BILLION), dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.uniform_(-0.03, 0.03).add_(parameter.ndim == 1)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(turns.MODEL).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    commands = parser.add_subparsers(required=True)
    timed, sized = commands.add_parser("speed"), commands.add_parser("memory")
    timed.add_argument("data", type=Path)
    timed.add_argument("--model", default=turns.MODEL)
    timed.add_argument("--ranks", type=int, default=2)
    timed.add_argument("--batch-size", type=int, default=8)
    timed.add_argument("--steps", type=int, default=5, help="timed ones, after the first")
    timed.set_defaults(measure=speed)
    sized.add_argument("--model")
    sized.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    sized.set_defaults(measure=memory)
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        options.measure(options, Path(folder))


if __name__ == "__main__":
    main()
