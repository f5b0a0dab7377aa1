"""Federated runs on CPUs: the aggregations side by side, and memory by the number of clients.

python -m benchmarks.federated quality DOLLY.jsonl [--aggregation NAME]...
python -m benchmarks.federated memory [--aggregation NAME]...
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks import turns
from benchmarks.turns import LAUNCHER, MODEL

# The model's own template, less its system prompt, which is as long as these rows.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TRAINED, HELD_OUT = 3, 2
"""Rows of each category."""
TOLERANCE = 0.1


def write_rows(path: Path, rows: list[dict[str, str]]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def partition(rows: list[dict[str, str]], folder: Path, *options: str) -> str:
    data = write_rows(folder.with_suffix(".jsonl"), rows)
    subprocess.run(
        [*LAUNCHER, "partition", data, folder, *options], check=True, capture_output=True
    )
    return str(folder)


def submit(folder: Path, config: dict[str, Any]) -> tuple[list[dict[str, Any]], int]:
    """The rounds, and the peak of resident memory in a rank."""
    folder.mkdir()
    (folder / "template.jinja").write_text(TEMPLATE)
    config["data"] |= {"template": "template.jinja", "cache": "cache"}
    (folder / "run.yaml").write_text(json.dumps({"output": "run"} | config))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    peak = turns.launcher(folder / "run.yaml", folder / "run").finish()
    status = subprocess.check_output([*LAUNCHER, "status", folder / "run", "--json"])
    return json.loads(status)["rounds"], peak


def quality(folder: Path, dolly: Path, aggregations: list[str]) -> bool:
    by_category = defaultdict(list)
    rows = map(json.loads, dolly.read_bytes().splitlines())
    for row in sorted(rows, key=lambda row: len("".join(row.values()))):
        if len(row["response"]) >= 30:
            by_category[row["category"]].append(row)
    shortest = [own[: TRAINED + HELD_OUT] for own in by_category.values()]
    options = (f"--clients={len(shortest)}", "--by=shards", "--shards=1")
    clients = partition([row for own in shortest for row in own[::2]], folder / "clients", *options)
    held_out = write_rows(folder / "held_out.jsonl", [r for own in shortest for r in own[1::2]])
    fell = []
    for name in aggregations:
        config = {
            "model": {"name": MODEL},
            "data": {"train": clients, "eval": held_out},
            "adapter": {"r": 8, "lora_alpha": 16},
            "train": {"batch_size": 2, "learning_rate": 1e-3, "schedule": "constant"},
            "federated": {"rounds": 3, "aggregation": name},
        }
        rounds, _ = submit(folder / name, config)
        losses = [one["eval_loss"] for one in rounds]
        errors = [one["aggregation_error"] for one in rounds[1:]]
        print(f"{name:<8}held-out loss", *(f"{loss:.4f}" for loss in losses), end="  ")
        print("aggregation error", *(f"{error:.1%}" for error in errors), flush=True)
        fell.append(losses == sorted(set(losses), reverse=True))
    return all(fell)


def memory(folder: Path, aggregations: list[str]) -> bool:
    """On two of the model's layers: a whole base would hide what the clients add."""
    cut = (
        "import sys, transformers as t; name, folder = sys.argv[1:];"
        "t.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=2).save_pretrained(folder);"
        "t.AutoTokenizer.from_pretrained(name).save_pretrained(folder)"
    )
    subprocess.run(
        [sys.executable, "-c", cut, MODEL, folder / "m"], check=True, capture_output=True
    )
    clients = {}
    for count in (10, 100):
        rows = [
            {"prompt": f"Double {n}.", "completion": f"It is {2 * n}."} for n in range(2 * count)
        ]
        clients[count] = partition(rows, folder / f"clients-{count}", f"--clients={count}")
    ratios = []
    for name in aggregations:
        peaks = []
        for count, data in clients.items():
            config = {
                "model": {"name": str(folder / "m")},
                "data": {"train": data},
                "federated": {"rounds": 1, "aggregation": name},
            }
            peaks.append(submit(folder / f"{name}-{count}", config)[1])
        ratios.append(peaks[1] / peaks[0])
        few, many = (peak >> 20 for peak in peaks)
        print(f"{name:<8}10 clients {few} MiB  100 clients {many} MiB  ratio {ratios[-1]:.3f}")
    return max(ratios) <= 1 + TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["quality", "memory"])
    parser.add_argument("dolly", type=Path, nargs="?", help="databricks-dolly-15k, as JSON Lines")
    parser.add_argument("--aggregation", action="append", choices=["fedavg", "ffa", "svd"])
    options = parser.parse_args()
    if options.what == "quality" and not options.dolly:
        parser.error("quality needs the data's path")
    aggregations = options.aggregation or ["fedavg", "ffa", "svd"]
    with tempfile.TemporaryDirectory() as name:
        if options.what == "quality":
            sys.exit(not quality(Path(name), options.dolly, aggregations))
        sys.exit(not memory(Path(name), aggregations))


if __name__ == "__main__":
    main()
