"""How long `status` and `compare` take on many runs, and how often they ask Slurm.

    sudo python -m benchmarks.many_runs

One tiny run is trained and merged, and copied with other settings and a longer metrics.jsonl. A
quarter of the copies have a real job waiting on the test cluster. Each command is a new process,
and takes turns with `status` of a single run, which is little more than the program's start.
"""

import argparse
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.turns import LAUNCHER, in_own_process, print_table, spread
from launcher.cluster import slurm
from launcher.runs import delivery, metrics
from launcher.runs.folder import RunFolder
from launcher.runs.records import StageRecord, Submission
from launcher.stages import stored_jobs
from tests import testbed, tiny

COMMANDS = ["status runs/0/0", "status runs", "status runs --json"]
COMMANDS += ["compare runs", "compare runs --json"]
SLURM = ("squeue", "scontrol", "sacct", "sinfo")


def train(folder: Path) -> Path:
    rows = tiny.write_jsonl(folder / "rows.jsonl", tiny.rows(40))
    config = {
        "output": "trained",
        "model": {"name": str(tiny.model(folder / "model"))},
        "data": {"train": str(rows), "eval_size": 8, "cache": "cache"},
        "train": {"steps": 2},
        "merge": True,
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    subprocess.run([*LAUNCHER, "submit", folder / "run.yaml"], check=True, capture_output=True)
    return folder / "trained"


def copy(trained: RunFolder, run: RunFolder, draw: random.Random, steps: int) -> None:
    shutil.copytree(trained.path, run.path)
    config = run.config()
    changed = {"learning_rate": round(10 ** draw.uniform(-5, -3), 7), "steps": steps}
    run.store(
        config.model_copy(update={"train": config.train.model_copy(update=changed)}), run.plan()
    )
    line = next(one for one in metrics.read(run.metrics) if "loss" in one)
    lines = [{"step": 0, "eval_loss": 9.0}, *(line | {"step": n + 1} for n in range(steps))]
    lines.append({"step": steps, "eval_loss": draw.uniform(1, 2)})
    run.metrics.write_text("".join(json.dumps(one) + "\n" for one in lines))
    run.write(delivery.RECORD, delivery.Delivery(step=steps, last_step=steps))


def queue(run: RunFolder) -> None:
    """As if it had been preempted, and waited to go on."""
    log = f"--output={run.stage_log('train')}"
    job = slurm.command("sbatch", "--parsable", "--hold", log, "--wrap=true").strip()
    submission = Submission(stages=["train"], jobs={"train": job})
    stored_jobs.note_origin(run, submission)
    run.write("train", StageRecord())
    run.write("submission", submission)
    for output in (run.adapter, run.merged):
        shutil.rmtree(output)


def counting(folder: Path) -> Path:
    """Put scripts before Slurm's commands, each of which adds its name to the returned file."""
    (scripts := folder / "bin").mkdir()
    calls = folder / "calls"
    for name in SLURM:
        note = f"echo {name} >> {shlex.quote(str(calls))}"
        (scripts / name).write_text(f'#!/bin/sh\n{note}\nexec {shutil.which(name)} "$@"\n')
        (scripts / name).chmod(0o755)
    os.environ["PATH"] = f"{scripts}:{os.environ['PATH']}"
    return calls


def measure(trained: Path, count: int, steps: int, repeats: int) -> None:
    folder, draw = trained.parent, random.Random(0)
    for number in range(count):
        run = RunFolder(folder / "runs" / str(number // 20) / str(number))
        copy(RunFolder(trained), run, draw, steps)
        if number % 4 == 3:
            queue(run)
    calls = counting(folder)
    # An installed package has its bytecode, which a checkout may lack.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    for command in ("status", "compare"):
        subprocess.check_output([*LAUNCHER, command, "runs/0"], cwd=folder)
    seconds: dict[str, list[float]] = {command: [] for command in COMMANDS}
    cpu: dict[str, list[float]] = {command: [] for command in COMMANDS}
    asked, said = {}, {}
    for command in COMMANDS * repeats:
        calls.write_text("")
        started, before = time.perf_counter(), sum(os.times()[2:4])
        said[command] = subprocess.check_output([*LAUNCHER, *command.split()], cwd=folder)
        seconds[command].append(time.perf_counter() - started)
        cpu[command].append(sum(os.times()[2:4]) - before)
        asked[command] = Counter(calls.read_text().split())
    expected = Counter(completed=count - count // 4, pending=count // 4)
    listed = json.loads(said["status runs --json"]), json.loads(said["compare runs --json"])["runs"]
    if any(Counter(run["state"] for run in runs) != expected for runs in listed):
        sys.exit(f"The commands did not find these runs: {dict(expected)}.")
    single = seconds[COMMANDS[0]]
    print_table(
        ["Command", "Seconds", "CPU seconds", "Times one run's status", "Calls to Slurm"],
        (
            [
                f"`{command}`",
                spread(seconds[command], 2),
                spread(cpu[command], 2),
                spread((own / one for own, one in zip(seconds[command], single, strict=True)), 1),
                ", ".join(f"{n} `{name}`" for name, n in asked[command].items()) or "none",
            ]
            for command in COMMANDS
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trained = in_own_process(train, Path(folder))
        with (
            testbed.running() as cluster,
            ProcessPoolExecutor(1, initializer=cluster.enter, initargs=("login",)) as login,
        ):
            login.submit(measure, trained, options.runs, options.steps, options.repeats).result()


if __name__ == "__main__":
    main()
