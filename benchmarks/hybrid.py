"""Hybrids on short rows: batched, one example at a time, and in plain transformers with PEFT.

python -m benchmarks.hybrid [FAMILY ...] [--steps N] [--batch-size N] [--width N]

The models are random, with three recurrent layers to one of attention, and one token for each
byte. The launcher runs as users run it. The peer pads each step's rows into one batch.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import turns
from benchmarks.turns import MIB, Trainer, spread
from launcher.data.cache import Prepared

FAMILIES = ("Qwen3.5", "LFM2", "Granite 4 H dense")
OURS, SINGLE, PEER = "launcher", "launcher, one example at a time", "transformers and PEFT, padded"
_ONE_AT_A_TIME = """import os
if "RANK" in os.environ:
    from launcher.cluster.environment import settle_in
    settle_in(1)
    from launcher.models.batchable import Probe
    Probe._against_company = lambda _: "the benchmark says so"
"""
_TARGETS = r".*\.([qkv]_proj|in_proj\w*|(gate|up|down)_proj|w[123]|(input|output)_linear)"


def build_model(family: str, width: int, folder: Path) -> Path:
    from tests.families import catalog

    heads = width // 64
    recurrent = catalog.FAMILIES[family].text["layer_types"][0]
    sizes = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": 4,
        "layer_types": [recurrent] * 3 + ["full_attention"],
        "num_attention_heads": heads,
        "head_dim": 64,
        "initializer_range": 0.02,
    }
    own: dict[str, dict[str, int]] = {
        "Qwen3.5": {"linear_num_key_heads": heads, "linear_num_value_heads": heads}
        | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
        "LFM2": {"block_auto_adjust_ff_dim": False},
        "Granite 4 H dense": {"mamba_n_heads": 2 * heads, "mamba_d_head": 64, "mamba_d_state": 64}
        | {"mamba_chunk_size": 64, "shared_intermediate_size": 3 * width},
    }
    return catalog.build(family, folder, **sizes, **own[family])


def write_rows(path: Path, count: int) -> Path:
    """Most are short and a few are several times as long, as in real data."""
    draw = random.Random(0)

    def text() -> str:
        return "".join(draw.choices("abcdefgh", k=2 + min(int(draw.lognormvariate(2.5, 0.7)), 80)))

    rows = ({"prompt": text(), "completion": text()} for _ in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def peer(job: dict[str, Any]) -> None:
    import peft
    import torch
    from torch.nn.utils.rnn import pad_sequence

    from tests.families import catalog

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = catalog.released(job["model"], attn_implementation=None)
    torch.manual_seed(0)  # As the launcher does, so both adapters start from the same values.
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=_TARGETS)
    model = peft.get_peft_model(model, config).to(device).train()
    trained = [one for one in model.parameters() if one.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-4, weight_decay=0, fused=True)
    for rows in job["steps"]:
        ids, labels = (
            pad_sequence([torch.tensor(row[column]) for row in rows], True, filler).to(device)
            for column, filler in ((0, 0), (1, -100))
        )
        loss = model(input_ids=ids, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with Path(job["metrics"]).open("a") as file:
            file.write(json.dumps({"loss": loss.item()}) + "\n")


def measure(family: str, options: argparse.Namespace, folder: Path) -> list[list[str]]:
    size, count = options.batch_size, 1 + options.steps * options.turn
    model = turns.in_own_process(partial(build_model, family, options.width), folder / "model")
    data = write_rows(folder / "rows.jsonl", size * count)
    config = turns.write_config(folder, str(model), data, batch_size=size, steps=count)
    overrides = ["model.dtype=float32", f"adapter.target_modules={json.dumps(_TARGETS)}"]
    turns.plan(config, overrides)
    (cache,) = folder.glob("cache/**/cache.json")
    examples = Prepared(cache.parent).train
    rows = [examples[index] for index in range(size * count)]
    listed = [(ids.tolist(), np.where(mask, ids.astype(int), -100).tolist()) for ids, mask in rows]
    steps = [listed[start : start + size] for start in range(0, len(rows), size)]
    job, metrics = folder / "peer.json", folder / "peer.jsonl"
    job.write_text(json.dumps({"model": str(model), "steps": steps, "metrics": str(metrics)}))
    command = [sys.executable, "-m", "benchmarks.hybrid", "--peer", str(job)]
    trainers = {
        OURS: turns.launcher(config, folder / "batched", overrides),
        SINGLE: turns.launcher(config, folder / "single", overrides),
        PEER: Trainer(command, metrics, folder / "peer.log"),
    }
    (folder / "sitecustomize.py").write_text(_ONE_AT_A_TIME)
    trainers[SINGLE].environment = {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    peaks = turns.alternate(trainers, range(1, count + 1, options.turn))
    for name in ("batched", "single"):
        used = json.loads((folder / name / "state" / "setup.json").read_text())["batching"]["mode"]
        if (used == "single") != (name == "single"):
            sys.exit(f"The run that should be {name} was {used}.")
    lengths = np.array([len(ids) for ids, _ in rows])
    print(f"{family}: tokens in a row: {spread(lengths)}")
    turns.require_agreement(turns.largest_gap(trainers.values()))
    tokens = lengths[size:].reshape(options.steps, -1).sum(1)
    rates = {name: tokens / trainer.seconds[1:] for name, trainer in trainers.items()}
    return [
        [
            family if name == OURS else "",
            name,
            spread(own),
            "" if name == OURS else spread(rates[OURS] / own, 2),
            f"{peaks[name] / MIB:,.0f}",
        ]
        for name, own in rates.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("families", nargs="*", default=FAMILIES[:2], help=", ".join(FAMILIES))
    parser.add_argument("--width", type=int, default=512, help="a multiple of 128")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=5, help="timed turns, after the first step")
    parser.add_argument("--turn", type=int, default=1, help="steps in a turn; more on a GPU")
    parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        return peer(json.loads(options.peer.read_text()))
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    rows = []
    for family in options.families:
        with tempfile.TemporaryDirectory() as folder:
            rows += measure(family, options, Path(folder))
    turns.print_table(["Model", "Trainer", "Tokens/s", "launcher's ratio", "Peak MiB"], rows)


if __name__ == "__main__":
    main()
