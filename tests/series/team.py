"""A team whose data grows, with a series that is driven through the command line."""

import json
import random
import shlex
import subprocess
from contextlib import contextmanager

import yaml

from launcher.config.loading import load
from launcher.retrain.decision import deciding
from launcher.series.settings import for_series
from tests import tiny
from tests.driver import Run
from tests.testbed import wait_until

COLOURS = {"sky": "blue", "rose": "red", "lime": "green", "coal": "black"}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
SLURM = {"time": "20m", "env": ONE_THREAD}
HOSTILE = "<script>document.title='owned'</script>"


def rows(numbers, things=tuple(COLOURS)):
    """What a tiny model learns in a second, and gets wrong once the answers are shuffled."""
    asked = [(number, things[number % len(things)]) for number in numbers]
    return [
        {"prompt": f"{number}: {thing}", "completion": COLOURS[thing]} for number, thing in asked
    ]


class Team(Run):
    """Its first rows teach only half of what the held-out rows ask."""

    def __init__(self, folder, base, cluster=None, output=None, **sections):
        folder.mkdir(parents=True, exist_ok=True)
        self.cluster, self.config = cluster, folder / "run.yaml"
        self.environment = ONE_THREAD
        self.output = self.path = output or folder / "models"
        self.data = tiny.write_jsonl(folder / "rows.jsonl", rows(range(100, 132), ("sky", "rose")))
        self.held_out = [*rows(range(900, 907)), {"prompt": f"{HOSTILE} sky", "completion": "blue"}]
        tiny.write_jsonl(folder / "held_out.jsonl", self.held_out)
        settings = {
            "output": str(self.output),
            "model": {"name": str(base)},
            "data": {"train": "rows.jsonl", "eval": "held_out.jsonl"},
            "adapter": {"r": 4, "modules_to_save": ["lm_head"]},
            "train": {"batch_size": 8, "steps": 60, "learning_rate": 1e-2, "eval_steps": 15},
            "retrain": {
                "on_promote": 'echo "$LAUNCHER_EVENT ${LAUNCHER_RUN##*/}" >> reloads',
                "notify": "cat >> notified",
                "gate": {"min_rows": len(self.held_out)},
            },
        }
        for name, values in sections.items():
            joined = name in settings and isinstance(values, dict)
            settings[name] = settings[name] | values if joined else values
        self.config.write_text(yaml.safe_dump(settings))

    def add(self, more):
        with self.data.open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in more)

    def shuffle_answers(self):
        lines = [json.loads(line) for line in self.data.read_text().splitlines()]
        answers = random.Random(0).sample([row["completion"] for row in lines], len(lines))
        shuffled = [row | {"completion": one} for row, one in zip(lines, answers, strict=True)]
        tiny.write_jsonl(self.data, shuffled)

    def retrain(self, *arguments, **options):
        return json.loads(self.cli("retrain", self.config, "--json", *arguments, **options))

    def history(self):
        path = self.output / "series.json"
        return json.loads(path.read_text())["runs"] if path.exists() else []

    def current(self):
        link = self.output / "current"
        return link.readlink().name if link.is_symlink() else None

    def written(self, name):
        path = self.config.parent / name
        return path.read_text().splitlines() if path.exists() else []

    def notifications(self):
        return [(one["event"], one["run"]) for one in map(json.loads, self.written("notified"))]

    def stage(self, run, stage):
        path = self.output / run / "state" / f"{stage}.json"
        return json.loads(path.read_text())["state"] if path.exists() else None

    def kill(self, run, stage, when=lambda: True):
        """Kill that stage's job in mid-work, and return the current run."""

        def working():
            assert self.stage(run, stage) not in ("completed", "failed"), self.logs()
            return self.stage(run, stage) == "running" and when()

        wait_until(working, f"{stage} to run", 400)
        job = json.loads((self.output / run / "state/submission.json").read_text())["jobs"][stage]
        self.cluster.run("scancel", "--signal=KILL", "--full", job)
        self.cluster.kill_processes_of(job)  # Slurm waits first, and a short stage would finish.
        ended = ("CANCELLED", "FAILED")
        wait_until(lambda: self.cluster.job(job)["JobState"] in ended, "the job's end")
        return self.current()

    def logs(self):
        paths = sorted(self.output.glob("run-*/logs/*.log"))
        return "".join(f"\n== {path}\n{path.read_text(errors='replace')[-1500:]}" for path in paths)


class PrivateCron:
    """The real cron and crontab on the login node, which see nothing of this machine's tables."""

    def __init__(self, folder, cluster):
        (folder / "spool" / "crontabs").mkdir(parents=True)
        (folder / "nothing").mkdir()
        (folder / "empty").touch()
        masks = {"spool": "/var/spool/cron", "nothing": "/etc/cron.d", "empty": "/etc/crontab"}
        mounts = [f"mount --bind {shlex.quote(str(folder / a))} {b}" for a, b in masks.items()]
        script = "; ".join([*mounts, "mount -t tmpfs run /run", 'exec "$@"'])
        self.inside = ["sh", "-ec", script, "sh"]
        self.cluster = cluster

    def table(self, text=None):
        command = [*self.cluster.on("login"), *self.inside, "crontab", "-" if text else "-l"]
        return subprocess.run(
            command, input=text, capture_output=True, text=True, check=True
        ).stdout

    @contextmanager
    def running(self):
        daemon = subprocess.Popen([*self.cluster.on("login"), *self.inside, "cron", "-f"])
        try:
            yield
        finally:
            daemon.kill()
            daemon.wait()


def wait_for(team, condition, what, seconds=400):
    def met():
        failed = [event for event in team.written("notified") if '"event": "failed"' in event]
        assert not failed, f"{failed}\n{team.logs()}"
        return condition()

    return wait_until(met, what, seconds)


def decide(team, *overrides, force=False):
    """A `retrain` in this process, which carries no run out."""
    with deciding(for_series(load(team.config, overrides)), force) as done:
        return done
