"""Federated runs on CPUs: the aggregations side by side, and memory by the number of clients.

python -m benchmarks.federated quality DOLLY.jsonl [--aggregation NAME]... [--figures FOLDER]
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
CATEGORIES = ("brainstorming", "classification", "general_qa", "open_qa")
ROWS, HELD_OUT = 14, 3
"""Of each category: in all, and held out both by its client and for the global score."""
AGGREGATIONS = ["fedavg", "fedavgm", "fedadam", "ffa", "svd", "centralized", "local"]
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


def configured(folder: Path, config: dict[str, Any]) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "template.jinja").write_text(TEMPLATE)
    config["data"] |= {"template": "template.jinja", "cache": "cache"}
    (folder / "run.yaml").write_text(json.dumps({"output": "run"} | config))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return folder / "run.yaml"


def quality(folder: Path, dolly: Path, aggregations: list[str], figures: Path) -> None:
    by_category = defaultdict(list)
    rows = map(json.loads, dolly.read_bytes().splitlines())
    for row in sorted(rows, key=lambda row: len("".join(row.values()))):
        if len(row["response"]) >= 30:
            by_category[row["category"]].append(row)
    shortest = [row for name in CATEGORIES for row in by_category[name][:ROWS]]
    options = "--by=column", f"--test-per-category={HELD_OUT}"
    config = {
        "model": {"name": MODEL},
        "data": {"train": partition(shortest, folder / "clients", *options)},
        "adapter": {"r": 8, "lora_alpha": 16},
        "train": {"batch_size": 4, "learning_rate": 5e-4},
        "federated": {"rounds": 4, "schedule": "constant", "local_eval_size": HELD_OUT},
        "sweep": {"grid": {"federated.aggregation": aggregations, "train.seed": [0, 1]}},
    }
    config["federated"] |= {"local_keep_best": False, "score_clients_every": 0}
    subprocess.run([*LAUNCHER, "submit", configured(folder, config)], check=True)
    subprocess.run([*LAUNCHER, "compare", folder / "run"], check=True)
    page = f"--output={figures}.html"
    subprocess.run([*LAUNCHER, "report", folder / "run", page, "--figures", figures], check=True)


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
            file = configured(folder / f"{name}-{count}", config)
            peaks.append(turns.launcher(file, file.with_name("run")).finish())
        ratios.append(peaks[1] / peaks[0])
        few, many = (peak >> 20 for peak in peaks)
        print(f"{name:<8}10 clients {few} MiB  100 clients {many} MiB  ratio {ratios[-1]:.3f}")
    return max(ratios) <= 1 + TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["quality", "memory"])
    parser.add_argument("dolly", type=Path, nargs="?", help="databricks-dolly-15k, as JSON Lines")
    parser.add_argument("--aggregation", action="append", choices=[*AGGREGATIONS, "fedyogi"])
    parser.add_argument("--figures", type=Path, default=Path("federated-figures"))
    options = parser.parse_args()
    if options.what == "quality" and not options.dolly:
        parser.error("quality needs the data's path")
    with tempfile.TemporaryDirectory() as name:
        if options.what == "quality":
            quality(Path(name), options.dolly, options.aggregation or AGGREGATIONS, options.figures)
        else:
            sys.exit(not memory(Path(name), options.aggregation or ["fedavg", "ffa", "svd"]))


if __name__ == "__main__":
    main()
