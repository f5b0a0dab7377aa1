"""Drives a run through the command line as a user does, and does to it what clusters do."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml
from safetensors.numpy import load_file

from tests import tiny
from tests.safety import commands
from tests.testbed import wait_until

STEP_LINE = re.compile(r"(?:\n|  )step \d")
"""The last release wrote no time before it."""

ROOT = Path(__file__).parent.parent
WITH_LIBRARIES = ("submit", "check", "prepare", "retrain", "merge", "evaluate", "report", "predict")
"""The commands that may import torch or matplotlib. The others start quickly as they are."""


class Run:
    forks = False
    """Whether `cli` may fork from a preloaded interpreter. conftest.py sets it for each test."""

    def __init__(self, folder, model, cluster=None, steps=100, **sections):
        folder.mkdir(parents=True, exist_ok=True)
        self.cluster, self.steps = cluster, steps
        self.path, self.config = folder / "run", folder / "run.yaml"
        self.environment = {
            "OMP_NUM_THREADS": "1",
            "PYTHON": sys.executable,
            "XDG_STATE_HOME": str(folder),
        }
        settings = {
            "output": "run",
            "model": {"name": str(model)},
            "data": {
                "train": tiny.write_jsonl(folder / "train.jsonl", tiny.rows(43)).name,
                "eval": tiny.write_jsonl(folder / "eval.jsonl", tiny.rows(5, seed=1)).name,
                "cache": "cache",
            },
            "adapter": {"r": 4},
            "train": {"batch_size": 6, "steps": steps, "learning_rate": 5e-4},
        }
        for name, values in sections.items():
            joined = name in settings and isinstance(values, dict)
            settings[name] = settings[name] | values if joined else values
        self.config.write_text(yaml.safe_dump(settings))

    def start(self, *command, env=None, host="login"):
        """Start a command on the login node, or without a cluster on this machine."""
        prefix = self.cluster.on(host) if self.cluster else []
        return subprocess.Popen(
            [*prefix, *map(str, command)],
            env=os.environ | self.environment | (env or {}),
            cwd=self.config.parent,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def launch(self, *arguments, **options):
        return self.start(sys.executable, "-m", "launcher", *arguments, **options)

    def finish(self, process, code=0, timeout=600):
        out, err = process.communicate(timeout=timeout)
        return self._answer(process.returncode, code, out, err)

    def _answer(self, code, expected, out, err):
        assert code == expected, f"{out}\n{err}\n{self.logs()[-6000:]}"
        assert "Traceback" not in err
        return out + ("" if out.startswith(("{", "[")) else err)

    def cli(self, *arguments, code=0, **options):
        """Carry a command out. Use `launch` where its start or its signals are the point."""
        # The hub's client reads its variables as it is imported.
        needs_own_start = options or any(name.startswith("HF_") for name in self.environment)
        if needs_own_start or not (self.forks and arguments[0] in WITH_LIBRARIES):
            return self.finish(self.launch(*arguments, **options), code)
        env = os.environ | self.environment
        done = commands.launch(self.config.parent, arguments, env=env, cluster=self.cluster)
        return self._answer(done.code, code, done.out, done.err)

    def submit(self, *arguments, **options):
        return json.loads(self.cli("submit", self.config, "--json", *arguments, **options))

    def sbatch(self, *arguments):
        return self.finish(self.start("sbatch", "--parsable", *arguments)).strip()

    def status(self):
        return json.loads(self.cli("status", self.path, "--json"))

    def jobs(self):
        return self._json("submission")["jobs"]

    def stages(self):
        return self._json("submission")["stages"]

    def state(self, stage="train"):
        return self._json(stage).get("state")

    def attempts(self):
        return self._json("train").get("attempts", [])

    def logs(self):
        paths = sorted([*self.path.glob("logs/*.log"), *self.config.parent.glob("slurm-*.out")])
        return "".join(f"\n== {path.name}\n{path.read_text(errors='replace')}" for path in paths)

    def lines(self):
        path = self.path / "metrics.jsonl"
        text = path.read_text() if path.exists() else ""
        return [json.loads(line) for line in text.splitlines() if line.endswith("}")]

    def step(self):
        return max((line["step"] for line in self.lines() if "loss" in line), default=0)

    def adapter(self):
        return load_file(self.path / "adapter" / "adapter_model.safetensors")

    def wait(self, condition, what, seconds=240):
        def met():
            assert self.state() != "failed", f"failed before {what}\n{self.logs()[-6000:]}"
            return condition()

        return wait_until(met, what, seconds)

    def wait_for_training(self, attempt, steps=3):
        """Until that attempt has itself done some steps."""
        log = self.path / "logs" / f"train.attempt-{attempt}.rank-0.log"
        self.wait(
            lambda: log.exists() and len(STEP_LINE.findall(log.read_text())) >= steps,
            f"attempt {attempt} to train",
        )

    def wait_for_end(self, stage="train"):
        self.wait(lambda: self.state(stage) == "completed", f"the end of {stage}", 600)

    def heartbeat(self, attempt, rank):
        return self._json(f"attempts/{attempt}/heartbeat-{rank}")

    def pid(self, rank):
        """Of that rank in the newest attempt, once it has started."""
        return self.wait(
            lambda: self.heartbeat(len(self.attempts()), rank).get("pid"),
            f"rank {rank} to start",
        )

    def signal(self, rank, number):
        os.kill(self.pid(rank), number)

    def kill_while_saving(self):
        """Kill rank 0 while a checkpoint is half written. False if training ended first."""
        writer = psutil.Process(self.pid(0))
        before = set(self.path.glob("checkpoints/.step-*.partial"))
        with contextlib.suppress(psutil.NoSuchProcess):
            while writer.status() != psutil.STATUS_ZOMBIE:
                if set(self.path.glob("checkpoints/.step-*.partial")) - before:
                    writer.send_signal(signal.SIGSTOP)
                    time.sleep(0.05)
                    if set(self.path.glob("checkpoints/.step-*.partial")) - before:
                        writer.kill()
                        return True
                    writer.send_signal(signal.SIGCONT)
                time.sleep(0.001)
        return False

    def preempt(self):
        return self.sbatch("--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")

    def distance_from(self, other):
        ours, theirs = self.adapter(), other.adapter()
        assert ours.keys() == theirs.keys()
        return max(float(abs(ours[key] - theirs[key]).max()) for key in ours)

    def assert_ends_like(self, undisturbed):
        steps = [line["step"] for line in self.lines() if "loss" in line]
        assert steps == list(range(1, self.steps + 1))
        evaluations = [
            [line["step"] for line in run.lines() if "eval_loss" in line]
            for run in (self, undisturbed)
        ]
        assert evaluations[0] == evaluations[1]
        assert self.distance_from(undisturbed) <= 1e-5

    def _json(self, name):
        path = self.path / "state" / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else {}
