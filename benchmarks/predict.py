"""`predict` beside transformers' `pipeline`, on the same prompts and the same trained model.

    python -m benchmarks.predict DATA

DATA is a JSON Lines file with instructions, such as Dolly. The pipeline gets the merged model,
which is its fastest. Each is a new process, timed from its start to its file. They take turns.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.turns import LAUNCHER, MODEL, print_table, spread, write_config

PIPELINE = """
import json, sys
from transformers import pipeline

model, rows, output, most, batch_size = sys.argv[1:]
answer = pipeline("text-generation", model, dtype="float32", device="cpu")
answer.tokenizer.padding_side = "left"
chats = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in open(rows)]
options = {"max_new_tokens": int(most), "do_sample": False, "batch_size": int(batch_size)}
with open(output, "w") as file:
    for [one] in answer(chats, **options):
        print(json.dumps({"prediction": one["generated_text"][-1]["content"]}), file=file)
"""


def prompts(data: Path, count: int) -> list[dict[str, str]]:
    rows = map(json.loads, data.read_text(encoding="utf-8").splitlines()[:count])
    texts = ((row["instruction"], row.get("context") or row.get("input")) for row in rows)
    return [{"prompt": "\n\n".join(filter(None, parts))} for parts in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, most = Path(name), str(options.max_new_tokens)
        config = write_config(folder, options.model, options.data, steps=2, batch_size=2)
        few = ["merge=true", "data.max_rows=4"]
        subprocess.run([*LAUNCHER, "submit", config, *few], check=True, capture_output=True)
        rows, run = folder / "rows.jsonl", folder / "run"
        rows.write_text("".join(json.dumps(r) + "\n" for r in prompts(options.data, options.rows)))
        sizes = {f"`pipeline`, batch size {size}": size for size in options.batch_sizes}
        seconds: dict[str, list[float]] = {one: [] for one in ("`predict`", *sizes)}
        answers = {}
        for turn, one in enumerate([*seconds] * options.repeats):
            output = folder / f"{turn}.jsonl"
            command = [
                *LAUNCHER,
                "predict",
                run,
                rows,
                "--output",
                output,
                "--max-new-tokens",
                most,
            ]
            if one in sizes:
                given = run / "merged", rows, output, most, str(sizes[one])
                command = [sys.executable, "-c", PIPELINE, *given]
            started = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            seconds[one].append(time.perf_counter() - started)
            answers[one] = [json.loads(line)["prediction"].strip() for line in output.open()]
    ours = seconds["`predict`"]
    print_table(
        ["Program", "Seconds", "Times `predict`'s", "Equal answers"],
        (
            [
                one,
                spread(own, 1),
                spread((theirs / our for theirs, our in zip(own, ours, strict=True)), 2),
                f"{sum(map(str.__eq__, answers[one], answers['`predict`']))} of {options.rows}",
            ]
            for one, own in seconds.items()
        ),
    )


if __name__ == "__main__":
    main()
