"""Time and memory of preparing data, at two sizes and beside TRL.

    python -m benchmarks.prepare gsm8k/train.jsonl

The file's question and answer rows are repeated, each made distinct, as conversations. Every
measurement is a new process with an empty cache, and its clock starts after the imports.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH = 1024

Work = Callable[[], tuple[int, int]]
"""Prepares the rows, and returns the number of examples and of tokens."""


def ours(rows: Path, model: Path, scratch: Path, _: int) -> Work:
    from transformers import AutoTokenizer

    from launcher.artifacts.pinned import PinnedModel
    from launcher.config.schema import Config
    from launcher.data import cache_key, prepare

    AutoTokenizer.from_pretrained(
        model
    )  # Finishes the lazy imports. The clock covers a second load.
    data = {"train": str(rows), "cache": scratch, "max_length": MAX_LENGTH}
    config = Config(output=scratch, model={"name": str(model)}, data=data)
    pinned = PinnedModel(name=MODEL, revision=None, path=model, fingerprint="")

    def work() -> tuple[int, int]:
        train = prepare.prepare(config, pinned, cache_key.pin(config, pinned)).train
        return len(train), int(train.lengths.sum())

    return work


def trl(rows: Path, model: Path, scratch: Path, processes: int) -> Work:
    import datasets
    import pyarrow.compute
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(model)
    # The trainer prepares its data when it is built, so it gets a model that costs no time.
    small = {"hidden_size": 18, "head_dim": 2, "intermediate_size": 8, "num_hidden_layers": 1}
    network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, **small))
    settings = SFTConfig(
        str(scratch),
        max_length=MAX_LENGTH,
        assistant_only_loss=True,
        dataset_num_proc=processes if processes > 1 else None,
        use_cpu=True,
        bf16=False,
    )

    def work() -> tuple[int, int]:
        data = datasets.Dataset.from_json(str(rows), cache_dir=str(scratch))
        train = SFTTrainer(network, settings, train_dataset=data, processing_class=tokenizer)
        ids = train.train_dataset.data["input_ids"]
        return len(ids), pyarrow.compute.sum(pyarrow.compute.list_value_length(ids)).as_py()

    return work


def write_rows(source: Path, target: Path, count: int) -> Path:
    pairs = [json.loads(line) for line in source.read_text(encoding="utf-8").splitlines()]
    with target.open("w", encoding="utf-8") as file:
        for number, pair in zip(range(count), itertools.cycle(pairs)):
            question = {"role": "user", "content": f"{number}. {pair['question']}"}
            answer = {"role": "assistant", "content": pair["answer"]}
            print(json.dumps({"messages": [question, answer]}), file=file)
    return target


def memory(process: psutil.Process) -> int:
    """Of a process and its children, counting the pages that they share once."""
    try:
        family = [process, *process.children(recursive=True)]
        return sum(member.memory_full_info().pss for member in family)
    except psutil.Error:
        return 0


def measure(tool: str, rows: Path, model: str, processes: int) -> dict[str, float]:
    command = [sys.executable, __file__, str(rows), "--child", tool, model, str(processes)]
    with tempfile.TemporaryFile("w+") as log:
        child, peak = psutil.Popen(command, stdout=log, stderr=log), 0
        while child.poll() is None:
            before = time.process_time()
            peak = max(peak, memory(child))
            # Reading the page tables is slow, and must not take the CPU from what is measured.
            time.sleep(max(0.25, 30 * (time.process_time() - before)))
        log.seek(0)
        output = log.read()
    if child.returncode:
        raise subprocess.SubprocessError(output)
    result = next(line for line in output.splitlines() if line.startswith('{"seconds"'))
    return json.loads(result) | {"peak": peak}


def run_child(rows: Path, tool: str, model: str, processes: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        work = {"ours": ours, "trl": trl}[tool](rows, Path(model), Path(scratch), int(processes))
        start, before = time.perf_counter(), sum(os.times()[:4])
        examples, tokens = work()
        seconds, cpu = time.perf_counter() - start, sum(os.times()[:4]) - before
    result = {"seconds": seconds, "cpu": cpu, "examples": examples, "tokens": tokens}
    print(f"\n{json.dumps(result)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="JSON Lines with question and answer")
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return run_child(arguments.source, *arguments.child)

    from huggingface_hub import snapshot_download

    model = snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt"])
    cpus = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        small = write_rows(arguments.source, Path(scratch, "small.jsonl"), arguments.rows)
        large = write_rows(arguments.source, Path(scratch, "large.jsonl"), 10 * arguments.rows)
        # The small run comes on both sides of the others, since a shared machine's speed drifts.
        order = [("ours", small, cpus), ("trl", small, 1), ("trl", small, cpus)]
        order += [("ours", large, cpus), ("ours", small, cpus)]
        results = []
        for tool, rows, processes in order:
            results.append(result := measure(tool, rows, model, processes))
            print(
                f"{tool:4} {processes} processes {result['examples']:8,} rows "
                f"{result['tokens']:11,} tokens {result['seconds']:6.1f} s "
                f"(CPU {result['cpu']:5.1f} s) {result['peak'] / 1e9:5.2f} GB",
                flush=True,
            )
    for clock, name in {"seconds": "By the clock", "cpu": "In CPU time"}.items():
        first, trl_alone, trl_parallel, tenfold, last = (result[clock] for result in results)
        usual = statistics.mean([first, last])
        print(
            f"{name}, ten times the rows take {tenfold / usual:.1f} times as long, "
            f"and TRL at its best {min(trl_alone, trl_parallel) / usual:.1f} times."
        )


if __name__ == "__main__":
    main()
