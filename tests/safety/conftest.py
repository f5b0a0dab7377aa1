"""A folder in which every command has been given once, and which a test can put back as it was."""

import shutil

import pytest
import yaml

from tests import tiny
from tests.safety.commands import launch

RUN = {
    "output": "run",
    "data": {"train": "rows.jsonl", "eval": "held_out.jsonl", "cache": "cache"},
    "adapter": {"r": 2},
    "train": {"batch_size": 4, "steps": 3, "learning_rate": 1e-2, "checkpoint_steps": 2},
    "merge": True,
    "evaluate": {"generate": 0},
}
CONFIGS = {
    "run": RUN,
    "tracked": RUN | {"output": "tracked", "trackers": {"use": "tensorboard"}, "merge": False},
    "full": RUN | {"output": "full", "adapter": {"type": "none"}, "merge": False},
    "series": RUN
    | {"output": "series", "retrain": {"keep": 1, "gate": {"margin": 100, "min_rows": 8}}},
    "federated": RUN
    | {
        "output": "federated",
        "data": RUN["data"] | {"train": "[ab].jsonl"},
        "train": {"batch_size": 4, "steps": 1, "learning_rate": 1e-2},
        "federated": {"rounds": 2, "fedit_layout": True},
    },
}


class Desk:
    def __init__(self, root, model):
        self.folder, self._kept = root / "desk", root / "kept"
        self.folder.mkdir()
        for seed, name in enumerate(("rows", "held_out", "a", "b")):
            tiny.write_jsonl(self.folder / f"{name}.jsonl", tiny.rows(8, seed))
        for name, settings in CONFIGS.items():
            text = yaml.safe_dump(settings | {"model": {"name": str(model)}})
            (self.folder / f"{name}.yaml").write_text(text)

    def give(self, command):
        """Whatever the folder holds, a command succeeds or says why not."""
        done = launch(self.folder, command)
        assert done.code in (0, 1, 2), str(done)
        assert "Traceback" not in done.out + done.err or command.startswith("logs"), str(done)
        assert done.code == 0 or done.err.strip() or done.out.strip(), str(done)
        return done

    def succeed(self, *commands):
        for command in commands:
            assert (done := self.give(command)).code == 0, str(done)

    def keep(self):
        _copy(self.folder, self._kept)

    def put_back(self):
        _copy(self._kept, self.folder)


def _copy(source, target):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, symlinks=True)


@pytest.fixture
def desk(tmp_path, llama):
    return Desk(tmp_path, llama)
