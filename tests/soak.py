"""Faults of every kind at seeded random moments, on the test cluster. It needs root.

python -m tests.soak [--faults 30] [--seed 0]
"""

import argparse
import contextlib
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests import testbed, tiny
from tests.driver import Run

KINDS = ("preempt", "time limit", "kill", "freeze", "kill while saving", "signal")
FAULTS_PER_RUN = 10
STEPS = 300
TRAIN = {"learning_rate": 2e-4, "checkpoint_steps": 5, "hang_timeout": "25s", "retries": 12}
LIMIT, MARGIN = 600, 525
"""Every job stops for its time limit after 75 seconds."""


def strike(run, kind, draw):
    """Returns what was done, or None if the attempt ended by itself first."""
    number = len(run.attempts())
    rank = draw.randrange(2)

    def over():
        return run.attempts()[number - 1]["ended"] is not None

    def training():
        log = run.path / "logs" / f"train.attempt-{number}.rank-0.log"
        return over() or (log.exists() and "\nstep " in log.read_text())

    if kind == "time limit":
        run.wait(training, "training")
        # Slow the run down until the limit comes.
        while not over():
            for signal_number, pause in ((signal.SIGSTOP, 2), (signal.SIGCONT, 0.02)):
                with contextlib.suppress(ProcessLookupError):
                    if len(run.attempts()) == number:
                        run.signal(rank, signal_number)
                time.sleep(pause)
        return kind
    run.pid(rank)
    if kind != "kill while saving" and draw.random() < 0.25:
        moment = "while loading"
        time.sleep(draw.uniform(0, 4))
    else:
        moment = "while training"
        run.wait(training, "training")
        time.sleep(draw.uniform(0, 1.5))
    if over():
        return None
    if kind == "preempt":
        run.preempt()
    elif kind == "kill while saving":
        if not run.kill_while_saving():
            return None
    else:
        numbers = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "signal": signal.SIGTERM}
        run.signal(rank, numbers[kind])
    run.wait(over, "the attempt to end")
    return kind if kind.endswith("saving") else f"{kind} {moment}"


def disturbed(run, kinds, draw):
    """Apply faults from `kinds` while the run lasts, and return those that were applied."""
    run.submit()
    done = []
    while kinds and len(done) < FAULTS_PER_RUN:
        run.wait(
            lambda: run.state() == "completed" or any(not a["ended"] for a in run.attempts()[-1:]),
            "an attempt",
        )
        if run.state() == "completed":
            break
        if what := strike(run, kinds[-1], draw):
            print(f"  step {run.step()}: {what}", flush=True)
            done.append(kinds.pop())
    run.wait_for_end("merge")
    return done


def soak(folder, cluster, faults, seed):
    draw = random.Random(seed)
    kinds = [KINDS[number % len(KINDS)] for number in range(faults)]
    draw.shuffle(kinds)
    model = tiny.model(folder / "model")
    plain = Run(folder / "plain", model, steps=STEPS, train=TRAIN)
    plain.submit()
    applied, right, runs = Counter(), 0, 0
    while kinds:
        engine = ("zero3", "fsdp", "ddp")[runs % 3]
        runs += 1
        print(f"run {runs}, {engine}", flush=True)
        slurm = {"nodes": 2, "cpus_per_task": 1, "time": f"{LIMIT}s", "stop_margin": f"{MARGIN}s"}
        sections = {"train": TRAIN, "engine": {"type": engine}, "slurm": slurm, "merge": True}
        run = Run(folder / str(runs), model, cluster, STEPS, **sections)
        try:
            applied.update(disturbed(run, kinds, draw))
            run.assert_ends_like(plain)
            right += 1
            print(f"  right: {run.distance_from(plain):.1e} from the undisturbed adapter")
        except AssertionError as error:
            print(f"  WRONG: {error}")
            cluster.run("scancel", "--user=root")
            del kinds[-1:]
    print(f"{right} of {runs} runs ended right, after {applied.total()} faults: {dict(applied)}")
    return right == runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"The runs stay in {scratch}.")
    test_cluster = testbed.Cluster(scratch / "cluster")
    try:
        test_cluster.start()
        sys.exit(not soak(scratch, test_cluster, options.faults, options.seed))
    finally:
        test_cluster.stop()
