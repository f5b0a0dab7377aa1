"""Faults of every kind, in every stage, at seeded random moments. It needs root."""

import argparse
import itertools
import math
import os
import random
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import testbed, tiny
from tests.soak import side_stages, training
from tests.soak.run import SLURM, STAGES, SoakRun

FAULTS_PER_RUN = 17
TURNS = ("train", "prepare", "train", "merge", "train", "evaluate")
"""Half of the faults are in training."""


def deal(faults, draw):
    """For each run, the kinds of fault in each of its stages."""
    kinds = {stage: itertools.cycle(side_stages.KINDS) for stage in STAGES}
    kinds["train"] = itertools.cycle(training.KINDS)
    runs = max(math.ceil(faults / FAULTS_PER_RUN), min(faults, 2))
    hands = [{stage: [] for stage in STAGES} for _ in range(runs)]
    for number in range(faults):
        stage = TURNS[number % len(TURNS)]
        hands[number * runs // faults][stage].append(next(kinds[stage]))
    for hand in hands:
        for own in hand.values():
            draw.shuffle(own)
    return hands


class Soak:
    def __init__(self, folder, seed):
        self.folder, self.seed = folder, seed
        self.model = tiny.model(folder / "model")
        self.plain = SoakRun(folder / "plain", self.model)
        self.applied, self.distances, self.wrong = [], [], []
        self.clusters, self.started, self.lock = [], time.monotonic(), threading.Lock()

    def carry_out(self, hands, at_once):
        with ThreadPoolExecutor(at_once + 1) as pool:
            self.undisturbed = pool.submit(self.plain.submit)
            try:
                list(pool.map(self._use_up, hands, hands.values()))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                for cluster in self.clusters:
                    cluster.stop()

    def _use_up(self, number, hand):
        """A run may end before it has met all its faults. Another like it then gets the rest."""
        engine = ("zero3", "fsdp", "ddp")[number % 3]
        inline, mode = number % 2, ("REQUEUE", "CANCEL")[number // 2 % 2]
        draw = random.Random(f"{self.seed} {number}")
        sections = {
            "engine": {"type": engine},
            "slurm": SLURM | {"side_jobs": "inline"} if inline else SLURM,
        }
        self.clusters.append(cluster := testbed.Cluster(self.folder / f"cluster-{number}"))
        cluster.start(preempt_mode=mode)
        for name in (f"{number}{letter}" for letter in "abc"):
            self._say(name, f"{engine}, {'inline' if inline else 'side jobs'}, PreemptMode={mode}")
            run = SoakRun(self.folder / name, self.model, cluster, **sections)
            try:
                self._disturb(name, run, hand, draw)
                self.undisturbed.result()
                run.assert_ends_like(self.plain)
            except Exception:
                self.wrong.append(name)
                self._say(name, f"WRONG: {traceback.format_exc()}")
                break
            self.distances.append(run.distance_from(self.plain))
            self._say(name, f"right: {self.distances[-1]:.1e} from the undisturbed adapter")
            if not any(hand.values()):
                break
        cluster.stop()

    def _disturb(self, name, run, hand, draw):
        sides = {s: side_stages.Traps(run, s, hand[s], draw) for s in STAGES if s != "train"}
        run.submit()
        for stage in STAGES:
            own = (
                sides[stage].disturb()
                if stage in sides
                else training.disturb(run, hand[stage], draw)
            )
            for kind, moment in own:
                self.applied.append((stage, kind))
                self._say(name, f"{stage}: {kind}, {moment}")
        run.wait_for_end("evaluate")
        run.wait_for_an_empty_queue()

    def _say(self, name, text):
        with self.lock:
            print(f"{time.monotonic() - self.started:4.0f} s  run {name}  {text}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--slurm", choices=testbed.VERSIONS, default=testbed.Site.default_version)
    parser.add_argument(
        "--at-once",
        type=int,
        default=3 * len(os.sched_getaffinity(0)),
        help="how many runs go on together, each on a cluster of its own",
    )
    parser.add_argument("--runs", type=int, nargs="+", help="repeat only these, by their numbers")
    options = parser.parse_args()
    if missing := testbed.what_is_missing():
        sys.exit(missing)
    testbed.Site.default_version = options.slurm
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"The runs stay in {folder}.", flush=True)
    soak = Soak(folder, options.seed)
    dealt = enumerate(deal(options.faults, random.Random(options.seed)))
    hands = {number: hand for number, hand in dealt if number in (options.runs or [number])}
    faults = sum(len(kinds) for hand in hands.values() for kinds in hand.values())
    soak.carry_out(hands, options.at_once)
    for stage in STAGES:
        print(f"{stage}: {dict(Counter(kind for own, kind in soak.applied if own == stage))}")
    right = len(soak.distances)
    print(
        f"On Slurm {options.slurm}, {right} of {right + len(soak.wrong)} runs ended right after "
        f"{len(soak.applied)} of {faults} faults. The largest difference from the "
        f"undisturbed adapter was {max(soak.distances, default=math.nan):.1e}."
    )
    sys.exit(bool(soak.wrong) or len(soak.applied) < faults)


if __name__ == "__main__":
    main()
