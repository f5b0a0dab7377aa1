import json
import os
import subprocess
import sys

import pytest
import yaml


class Doctor:
    """Gives the command as a user does, on the login node or on this machine."""

    def __init__(self, folder):
        self.folder, self.shared = folder, folder / "shared"
        self.shared.mkdir()

    def config(self, **sections):
        settings = {
            "output": "shared/runs/first",
            "model": {"name": "./no-such-model"},
            "data": {"train": "no-such-rows.jsonl", "eval": "none.jsonl", "cache": "cache"},
        }
        path = self.folder / "run.yaml"
        path.write_text(yaml.safe_dump(settings | sections))
        return path

    def start(self, *arguments, cluster=None, env=None, python=(sys.executable,)):
        prefix = cluster.on("login") if cluster else []
        return subprocess.Popen(
            [*prefix, *python, "-m", "launcher", "doctor", *map(str, arguments)],
            env=os.environ | (env or {}),
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *arguments, code, **options):
        """The checks by name. `report` and `said` keep the rest."""
        process = self.start(*arguments, "--json", **options)
        self.out, self.said = process.communicate(timeout=600)
        assert process.returncode == code, self.said[-3000:] + self.logs()
        assert "Traceback" not in self.said
        self.report = json.loads(self.out)
        return {check["name"]: check for check in self.report.get("checks", [])}

    def logs(self):
        logs = sorted(self.folder.glob("**/launcher-doctor-*/**/*.log"))
        return "".join(f"\n== {path.name}\n{path.read_text()[-3000:]}" for path in logs)

    def having(self, status):
        return [check["name"] for check in self.report["checks"] if check["status"] == status]


@pytest.fixture
def doctor(tmp_path):
    return Doctor(tmp_path)
