"""A bi-encoder's speed beside sentence-transformers', and its memory at two batch sizes, on a CPU.

python -m benchmarks.embedding ROWS.jsonl [--model NAME] [--steps N] [--batch N]

The rows have `query` and `pos`, with at least 512 distinct positives. Both sides train the same
LoRA on the same pairs, on one thread and without dropout. They take turns step by step, so that a
change in the machine's speed meets both. The peer's tokenizing is not timed.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import peft
import torch
import torch.distributed as dist

from launcher.checks.plan import check
from launcher.config.schema import Config
from launcher.data.cache import Prepared
from launcher.distributed import connect
from launcher.distributed.control import Control
from launcher.runs.folder import RunFolder
from launcher.training.assembly import build
from launcher.training.checkpoints import TrainState

Pairs = list[tuple[str, str]]
Step = Callable[[], float]
"""Trains on the next batch, and gives its loss."""

RATE = 2e-4
LEAST_SPEED, MOST_MEMORY = 1.3, 1.3


def distinct_pairs(path: Path) -> Pairs:
    """With a repeated text the losses would differ, and the launcher would have less to embed."""
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines()]
    by_query = {row["query"].strip(): row["pos"][0].strip() for row in rows}
    pairs = [(query, text) for text, query in {t: q for q, t in by_query.items()}.items()]
    random.Random(0).shuffle(pairs)
    return pairs


def ours(model: str, pairs: Pairs, batch: int, folder: Path) -> Step:
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps({"query": q, "pos": p}) + "\n" for q, p in pairs))
    config = Config.model_validate(
        {
            "output": folder / "run",
            "model": {"name": model},
            "task": {"type": "embedding"},
            "data": {"train": str(rows), "shuffle": False, "cache": folder / "cache"},
            "train": {"batch_size": batch, "learning_rate": RATE, "schedule": "constant"},
        }
    )
    report, run = check(config), RunFolder(config.output)
    run.store(config, report.plan)
    world = connect.join(0, report.topology, torch.device("cpu"), dist.HashStore(), 600)
    loop = build(run, config, report.plan, Prepared(report.plan.data.cache), world, Control())
    progress = TrainState()

    def step() -> float:
        loop._step(progress)
        return json.loads(run.metrics.read_text().splitlines()[-1])["loss"]

    return step


def peer(name: str, pairs: Pairs, batch: int, mini_batch: int | None) -> Step:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses

    model = SentenceTransformer(name, device="cpu")
    lora = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", exclude_modules=["pooler.dense"]
    )
    torch.manual_seed(0)
    peft.get_peft_model(model[0].model, lora)
    model.eval()
    loss = losses.MultipleNegativesRankingLoss(model, scale=50)
    if mini_batch:
        loss = losses.CachedMultipleNegativesRankingLoss(model, 50, mini_batch_size=mini_batch)
    trained = [one for one in model.parameters() if one.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=0, fused=True)
    columns = (zip(*pairs[at : at + batch], strict=True) for at in range(0, len(pairs), batch))
    batches = iter([[model.preprocess(list(texts)) for texts in both] for both in columns])

    def step() -> float:
        value = loss(next(batches), None)
        value.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    return step


def peak(model: str, pairs: Pairs, batch: int) -> int:
    """Bytes of this process, after one step."""
    with tempfile.TemporaryDirectory() as folder:
        ours(model, pairs[:512], batch, Path(folder))()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=64)
    options = parser.parse_args()
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    pairs, batch = distinct_pairs(options.rows), options.batch
    if len(pairs) < (needed := max(512, options.steps * batch)):
        sys.exit(f"{options.rows} has {len(pairs)} distinct pairs, and {needed} are needed.")

    peaks = []
    for size in (64, 512):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
            peaks.append(fresh.submit(peak, options.model, pairs, size).result())

    with tempfile.TemporaryDirectory() as folder:
        sides = {
            "launcher": ours(options.model, pairs, batch, Path(folder)),
            "sentence-transformers": peer(options.model, pairs, batch, None),
            "cached, 8 at a time": peer(options.model, pairs, batch, 8),
        }
        seconds, worst = dict.fromkeys(sides, 0.0), 0.0
        for _ in range(options.steps):
            losses = []
            for name, step in sides.items():
                started = time.process_time()
                losses.append(step())
                seconds[name] += time.process_time() - started
            worst = max(worst, max(losses) - min(losses))

    for name, spent in seconds.items():
        print(f"{name:<24}{options.steps * batch / spent:6.1f} pairs per CPU second")
    own, *others = seconds.values()
    speed, memory = min(others) / own, peaks[1] / peaks[0]
    print(f"speed: {speed:.2f} times the faster peer, with losses within {worst:.1e}")
    print(f"peak: {peaks[0] >> 20} MiB at batch 64, {peaks[1] >> 20} at 512: {memory:.2f} times")
    sys.exit(speed < LEAST_SPEED or memory > MOST_MEMORY or worst > 1e-4)


if __name__ == "__main__":
    main()
