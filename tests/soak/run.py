"""A run with all four stages, and what it must end like."""

import json
import os
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from launcher.data.sources import LARGE
from tests import tiny
from tests.driver import ROOT, Run
from tests.testbed import wait_until

STAGES = ("prepare", "train", "merge", "evaluate")
STEPS = 150
TRAIN = {"learning_rate": 2e-4, "checkpoint_steps": 5, "hang_timeout": "25s", "retries": 12}
SLURM = {"nodes": 2, "cpus_per_task": 1, "time": "1h", "stop_margin": "2m"}


class SoakRun(Run):
    def __init__(self, folder, model, cluster=None, **sections):
        stages = {"train": TRAIN, "merge": True, "evaluate": {"generate": 0}}
        super().__init__(folder, model, cluster, STEPS, **stages, **sections)
        self.folder = folder
        # A column that is not trained on makes the data large enough for a stage of its own.
        rows = tiny.rows(43)
        padding = {"padding": "." * (LARGE // len(rows) + 1)}
        tiny.write_jsonl(folder / "train.jsonl", [row | padding for row in rows])
        (folder / "tmp").mkdir()
        self.environment |= {
            "PYTHONPATH": os.pathsep.join(map(str, (Path(__file__).with_name("trap"), ROOT))),
            "SOAK_FOLDER": str(folder),
            "TMPDIR": str(folder / "tmp"),
            "CUDA_VISIBLE_DEVICES": "",
        }

    def wait(self, condition, what, seconds=400):
        def met():
            if value := condition():
                return value
            for stage in STAGES:
                record = self._json(stage)
                given_up = record.get("state") in ("failed", "stopped")
                assert not given_up, f"{stage} gave up before {what}: {record['fault']}"
            return None

        return wait_until(met, what, seconds)

    def wait_for_an_empty_queue(self):
        wait_until(lambda: not self.cluster.run("squeue", "--noheader"), "the jobs to end", pause=1)

    def assert_ends_like(self, undisturbed):
        super().assert_ends_like(undisturbed)
        assert self.status()["state"] == "completed"
        ours, theirs = (load_file(r.path / "merged/model.safetensors") for r in (self, undisturbed))
        assert ours.keys() == theirs.keys()
        gap = max(float(abs(ours[key] - theirs[key]).max()) for key in ours)
        assert gap <= 1e-5, f"the merged model is off by {gap}"
        ours, theirs = (run._json("evaluation")["metrics"] for run in (self, undisturbed))
        for role in ("base", "candidate"):
            assert ours[role] == pytest.approx(theirs[role], rel=1e-5), json.dumps([ours, theirs])
        left = [*self.path.glob(".*.partial"), *self.path.glob("checkpoints/.*.partial")]
        assert not left, f"half-written folders are left: {left}"
