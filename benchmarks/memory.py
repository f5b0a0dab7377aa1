"""The memory that `check` estimates for a rank, beside the peak that a short run on CPUs reaches.

python -m benchmarks.memory [--model NAME] [CASE ...]
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import turns

CASES = {
    "ddp": "",
    "fsdp": "engine.type=fsdp engine.ranks_per_node=2",
    "zero3": "engine.type=zero3 engine.ranks_per_node=2",
    "rank-128": "adapter.r=128",
    "long": "data.max_length=256",
    "checkpointed": "data.max_length=256 engine.activation_checkpointing=true",
}
TOLERANCE = 0.25


def estimated_and_measured(model: str, overrides: list[str], folder: Path) -> tuple[int, int]:
    rows = (
        {"prompt": f"Count from {start}.", "completion": " ".join(map(str, range(start, 400)))}
        for start in range(8)
    )
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "output": "run",
        "model": {"name": model},
        "data": {"train": "train.jsonl", "max_length": 64, "cache": "cache"},
        # DeepSpeed fetches ahead only from the third step on.
        "train": {"batch_size": 4, "steps": 3},
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    plan = turns.plan(folder / "run.yaml", overrides)
    peak = turns.launcher(folder / "run.yaml", folder / "run", overrides).finish()
    return plan["memory_per_device"][plan["engine"]], peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=turns.MODEL)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    options = parser.parse_args()
    print(f"{'case':<12}{'estimated':>12}{'measured':>12}{'error':>8}")
    errors = []
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            estimate, peak = estimated_and_measured(
                options.model, CASES[case].split(), Path(folder)
            )
        errors.append(estimate / peak - 1)
        print(
            f"{case:<12}{estimate >> 20:>8} MiB{peak >> 20:>8} MiB{errors[-1]:>+8.0%}", flush=True
        )
    sys.exit(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    main()
