"""Supervised fine-tuning beside TRL's SFTTrainer, on this machine's CPU or first GPU.

python -m benchmarks.train DATA [key.path=value ...] [--peers NAME,NAME] [--rounds N] [--steps N]

All train the same LoRA on the same tokens in the same precision, and must report the same losses.
The launcher runs as users run it, with `submit`. TRL gets its rows already tokenized.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks import turns
from benchmarks.turns import MIB, Trainer, spread
from launcher.cluster.allocator import CPU_ALLOCATOR
from launcher.data.batches import assign
from launcher.data.cache import Prepared
from launcher.tasks.causal import MicroBatch, Row

OURS = "launcher"
_KEEPS = {"gradient_checkpointing": False}
_FLAT = _KEEPS | {"padding_free": True}
_FLASH = _FLAT | {"attention": "flash_attention_2"}
_LIGER = {"use_liger_kernel": True}
"""TRL takes Liger's norm, RoPE and gate, and keeps its own fused loss."""
RIVAL = "flash-liger"
"""TRL at its best on a GPU: flash attention, Liger and `padding_free`, with nothing recomputed."""
PEERS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "one-by-one": _KEEPS | {"examples_at_once": 1},
    "padded": _KEEPS,
    "flat": _FLAT,
    "flat-2": _FLAT | {"examples_at_once": 2},
    "flat-4": _FLAT | {"examples_at_once": 4},
    "compiled": _KEEPS | {"examples_at_once": 1, "torch_compile": True},
    "flash": _FLASH,
    "liger": _KEEPS | _LIGER,
    "flash-liger": _FLASH | _LIGER,
    "unsloth": _KEEPS | {"unsloth": True},
}
_NEEDS = {
    RIVAL: ["flash_attn", "liger_kernel"],
    "flash": ["flash_attn"],
    "liger": ["liger_kernel"],
    "unsloth": ["unsloth"],
}
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2, "float16": 1e-2}


@dataclass
class Figures:
    rates: list[float] = field(default_factory=list)
    """Tokens per second, in each turn after the first."""
    first_step: list[float] = field(default_factory=list)
    memory: list[float] = field(default_factory=list)


class Benchmark:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder
        self.gpu = torch.cuda.is_available()
        self.turn = options.turn or (20 if self.gpu else 1)
        self.steps = 1 + options.steps * self.turn
        self.config = turns.write_config(
            folder, options.model, options.data, batch_size=options.batch_size, steps=self.steps
        )
        self.dtype = options.dtype or ("bfloat16" if self.gpu else "float32")
        self.overrides = [f"model.dtype={self.dtype}", *options.overrides]
        self.plan = turns.plan(self.config, self.overrides)
        self.model = json.loads((Path(self.plan["model"]["path"]) / "config.json").read_text())
        (cache,) = folder.glob("cache/**/cache.json")
        examples, wanted = Prepared(cache.parent).train, self.steps * options.batch_size
        if len(examples) < wanted:
            sys.exit(f"{options.data} has {len(examples)} examples, and {wanted} are needed.")
        self.rows = [examples[index] for index in range(wanted)]
        tokenized = [
            {"input_ids": ids.tolist(), "labels": np.where(trained, ids, -100).tolist()}
            for ids, trained in self.rows
        ]
        (folder / "rows.json").write_text(json.dumps(tokenized))
        self.figures: dict[str, Figures] = defaultdict(Figures)
        self.multiply_rates: list[float] = []
        self.shares: list[float] = []
        self.in_job: list[float] = []
        self.gaps: list[float] = []
        self.token_budget = 0
        """As the rank chose it, which knows its GPU."""

    def round(self, number: int, peers: list[str]) -> None:
        run = self.folder / f"{OURS}-{number}"
        trainers = {OURS: turns.launcher(self.config, run, self.overrides)}
        trainers |= {name: self._peer(name, number) for name in peers}
        on_gpu, beside = dict.fromkeys(trainers, 0), dict.fromkeys(trainers, 0)

        @contextmanager
        def noted(name: str, step: int) -> Iterator[None]:
            free, began = self._free_on_gpu(), time.time()
            yield
            # Only this trainer ran, and torch keeps the most that it has ever needed.
            on_gpu[name] += max(0, free - self._free_on_gpu())
            self._note(name, step, trainers[name].seconds[-1])
            if (name, step) == (OURS, 1):
                # `submit` stays beside the rank.
                beside[name] = psutil.Process(trainers[name].pid).memory_full_info().uss
                record = json.loads((run / "state" / "train.json").read_text())
                checking = record["attempts"][0]["started"] - began
                self.in_job.append(trainers[name].seconds[0] - checking)
                setup = json.loads((run / "state" / "setup.json").read_text())
                self.token_budget = setup["choice"]["token_budget"]

        order = dict(list(trainers.items())[:: -1 if number % 2 else 1])
        resident = turns.alternate(order, range(1, self.steps + 1, self.turn), noted)
        for name in trainers:
            self.figures[name].memory.append((on_gpu[name] or resident[name] + beside[name]) / MIB)
        self.gaps.append(turns.largest_gap(trainers.values()))

    def _note(self, name: str, step: int, seconds: float) -> None:
        if step == 1:
            self.figures[name].first_step.append(seconds)
            return
        size = self.options.batch_size
        rows = self.rows[(step - self.turn) * size : step * size]
        self.figures[name].rates.append(sum(len(ids) for ids, _ in rows) / seconds)
        if name == OURS:
            self.multiply_rates.append(self._multiply_rate())
            done = sum(self._operations(rows[n : n + size]) for n in range(0, len(rows), size))
            self.shares.append(done / seconds / self.multiply_rates[-1])

    def _peer(self, name: str, number: int) -> Trainer:
        job = self.folder / f"{name}-{number}.json"
        settings = {
            "model": self.plan["model"]["path"],
            "rows": str(self.folder / "rows.json"),
            "metrics": str(job.with_suffix(".jsonl")),
            "dtype": self.dtype,
            "steps": self.steps,
            "batch_size": self.options.batch_size,
            "settings": PEERS[name.removesuffix("+malloc")],
        }
        job.write_text(json.dumps(settings))
        command = [sys.executable, Path(__file__).with_name("trl_trainer.py"), job]
        variables = {"HF_HUB_OFFLINE": "1"} | (CPU_ALLOCATOR if name.endswith("+malloc") else {})
        return Trainer(command, job.with_suffix(".jsonl"), job.with_suffix(".log"), variables)

    def _free_on_gpu(self) -> int:
        return torch.cuda.mem_get_info()[0] if self.gpu else 0

    def _operations(self, rows: list[Row]) -> float:
        """The multiplications and additions of a step, without those that the launcher saves."""
        hidden, layers = self.model["hidden_size"], self.model["num_hidden_layers"]
        head = self.model["vocab_size"] * hidden
        frozen = self.plan["parameters"] - head * (2 - self.model["tie_word_embeddings"])
        total = 0
        for (members,) in assign([len(ids) for ids, _ in rows], 1, self.token_budget):
            batch = MicroBatch.of(
                [rows[n] for n in members], 0, torch.device("cpu"), sharing=lambda length: None
            )
            packing = batch.sequences.packing
            sizes = zip(packing.lengths, packing.contexts, strict=True)
            total += 6 * layers * hidden * sum(own * (2 * whole - own) for own, whole in sizes)
            total += sum(packing.lengths) * (4 * frozen + 6 * self.plan["trainable_parameters"])
            total += len(batch.labels) * 4 * head
        return total

    def _multiply_rate(self) -> float:
        """Operations per second of torch's product of two large square matrices."""
        size, device = (8192, "cuda") if self.gpu else (2048, "cpu")
        left = torch.randn(size, size, dtype=getattr(torch, self.dtype), device=device)
        product, seconds = torch.zeros_like(left), []
        for _ in range(3):
            started = time.perf_counter()
            torch.mm(left, left, out=product)[0, 0].item()
            seconds.append(time.perf_counter() - started)
        return 2 * size**3 / min(seconds)

    def report(self) -> None:
        def row(name: str, figures: Figures) -> list[str]:
            ratios = np.divide(self.figures[OURS].rates, figures.rates)
            return [
                name if name == OURS else f"TRL, `{name}`",
                spread(figures.rates),
                "" if name == OURS else spread(ratios, 2),
                spread(figures.memory),
                spread(figures.first_step, 1),
            ]

        turns.print_table(
            ["Trainer", "Tokens/s", "launcher's ratio", "Peak MiB", "Seconds to step 1"],
            (row(*pair) for pair in self.figures.items()),
        )
        ours = self.figures[OURS].rates
        trl = {n: one.rates for n, one in self.figures.items() if n not in (OURS, "unsloth")}
        if trl:
            best = max(trl, key=lambda name: float(np.median(trl[name])))
            ratios = spread(np.divide(ours, trl[best]), 2)
            print(f"\nlauncher's ratio to TRL's best here (`{best}`): {ratios}")
        if self.gpu and RIVAL not in trl:
            print(f"`{RIVAL}`, TRL's best on a GPU, did not run. It needs flash-attn and Liger.")
        print(f"\nlauncher, seconds from the end of its checks to step 1: {spread(self.in_job, 1)}")
        print(f"matrix multiplication, GFLOP/s: {spread(r / 1e9 for r in self.multiply_rates)}")
        print(f"launcher's share of that, %: {spread(100 * share for share in self.shares)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", help="of the launcher's config")
    parser.add_argument("--model", default=turns.MODEL)
    parser.add_argument("--dtype", choices=TOLERANCES)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--peers", help=f"of {', '.join(PEERS)}; NAME+malloc gets our allocator")
    parser.add_argument("--rounds", type=int, default=3, help="starts of each trainer")
    parser.add_argument("--steps", type=int, default=3, help="timed turns in a round")
    parser.add_argument("--turn", type=int, help="steps in a turn: 1 on a CPU, 20 on a GPU")
    options = parser.parse_intermixed_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    peers = ["defaults", "one-by-one"]
    if torch.cuda.is_available():
        installed = (name for name, needs in _NEEDS.items() if all(map(find_spec, needs)))
        peers = ["defaults", "padded", "flat", *installed]
    peers = options.peers.split(",") if options.peers else peers
    for peer in (name.removesuffix("+malloc") for name in peers):
        if peer not in PEERS:
            parser.error(f"unknown peer {peer}. Choose from {', '.join(PEERS)}.")
        if missing := [name for name in _NEEDS.get(peer, []) if not find_spec(name)]:
            parser.error(f"the peer {peer} needs {' and '.join(missing)}.")
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(options, Path(folder))
        for number in range(options.rounds):
            benchmark.round(number, peers)
    benchmark.report()
    turns.require_agreement(float(np.max(benchmark.gaps)), TOLERANCES[benchmark.dtype])


if __name__ == "__main__":
    main()
