"""Search over a corpus.

    python -m benchmarks.search scale FOLDER
    python -m benchmarks.search mining FOLDER

FOLDER has xquad_train.jsonl and xquad_corpus.jsonl. `scale` times a run of one step, with its two
evaluations, over corpora of random words. `mining` times the mine stage beside
sentence-transformers' `mine_hard_negatives`. Each is a new process, and they take turns.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.turns import LAUNCHER, MIB, in_own_process, print_table, spread

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NEGATIVES, MARGIN = 7, 0.05
PEER = f"""
import json, sys
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from sentence_transformers.util import mine_hard_negatives

model, pairs, corpus, output = sys.argv[1:]
rows, texts = ([json.loads(line) for line in open(name)] for name in (pairs, corpus))
mine_hard_negatives(
    Dataset.from_list(rows), SentenceTransformer(model, device="cpu"), verbose=False,
    corpus=[one["text"] for one in texts], num_negatives={NEGATIVES}, relative_margin={MARGIN},
    range_max=len(texts) - 100,
).to_json(output)
"""
STORE = """
import sys
from pathlib import Path
from launcher.checks.plan import check
from launcher.config.loading import load
from launcher.runs.folder import RunFolder

config = load(Path(sys.argv[1]), sys.argv[2:]).config
RunFolder(config.output).store(config, check(config).plan)
"""


def read(path: Path) -> list[dict]:
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))


def write(path: Path, rows: Iterable[dict]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def measured(command: Sequence[object]) -> tuple[float, int]:
    """Its seconds, and the peak resident bytes of its largest process."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def tiny_encoder(folder: Path) -> Path:
    from transformers import AutoTokenizer, BertConfig, BertModel

    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128}
    BertModel(BertConfig(num_hidden_layers=1, **sizes)).save_pretrained(folder / "tiny")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "tiny")
    return folder / "tiny"


def config_of(folder: Path, model: object, **task: object) -> Path:
    data = {"train": "pairs.jsonl", "corpus": "corpus.jsonl", "cache": "cache"}
    settings = {"model": {"name": str(model)}, "task": {"type": "embedding", **task}, "data": data}
    (folder / "run.yaml").write_text(json.dumps(settings | {"output": "run"}))
    return folder / "run.yaml"


def scale(folder: Path, passages: list[dict], sizes: list[int]) -> None:
    config = config_of(folder, in_own_process(tiny_encoder, folder))
    words, draw = [word for one in passages for word in one["text"].split()], random.Random(0)
    found = []
    for size in sizes:
        texts = (" ".join(draw.choices(words, k=draw.randrange(6, 18))) for _ in range(size))
        write(folder / "corpus.jsonl", ({"text": text} for text in texts))
        settings = f"output={folder}/{size}", "data.eval_size=100", "train.steps=1"
        found.append(measured([*LAUNCHER, "submit", config, *settings]))
    print_table(
        ["Passages", "Seconds", "Beyond the smallest", "Peak MiB"],
        (
            [f"{size:,}", f"{seconds:.1f}", f"{seconds - found[0][0]:.1f}", f"{peak / MIB:,.0f}"]
            for size, (seconds, peak) in zip(sizes, found, strict=True)
        ),
    )


def mining(folder: Path, passages: list[dict], repeats: int) -> None:
    corpus, pairs = write(folder / "corpus.jsonl", passages), folder / "pairs.jsonl"
    config = config_of(folder, MODEL, mine={"negatives": NEGATIVES, "margin": MARGIN})
    ours, theirs, run, output = [], [], folder / "run", folder / "theirs.jsonl"
    measured([sys.executable, "-c", STORE, config])
    for _ in range(repeats):
        ours.append(measured([sys.executable, "-m", "launcher.mining.miner", run]))
        theirs.append(measured([sys.executable, "-c", PEER, MODEL, pairs, corpus, output]))
    own = {(row["query"], text) for row in read(run / "mined/train.jsonl") for text in row["neg"]}
    peers = {(row["query"], row["negative"]) for row in read(output)}
    print_table(
        ["Miner", "Seconds", "Times the launcher's", "Peak MiB", "Negatives"],
        (
            [
                name,
                spread((seconds for seconds, _ in runs), 1),
                spread((one[0] / our[0] for one, our in zip(runs, ours, strict=True)), 2),
                f"{max(peak for _, peak in runs) / MIB:,.0f}",
                f"{len(found):,}",
            ]
            for name, runs, found in (
                ("launcher", ours, own),
                ("`mine_hard_negatives`", theirs, peers),
            )
        ),
    )
    print(f"{len(own & peers):,} negatives are the same.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["scale", "mining"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    passages = read(options.data / "xquad_corpus.jsonl")
    with tempfile.TemporaryDirectory() as name:
        rows = read(options.data / "xquad_train.jsonl")
        write(Path(name, "pairs.jsonl"), ({"query": r["query"], "pos": r["pos"][0]} for r in rows))
        if options.what == "scale":
            scale(Path(name), passages, options.sizes)
        else:
            mining(Path(name), passages, options.repeats)


if __name__ == "__main__":
    main()
