"""The scratch folder through which the command, its job and the ranks talk."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, RootModel

from launcher import atomic, secrets
from launcher.config.schema import Config
from launcher.doctor.report import NEEDS, Diagnosis, NodeFacts
from launcher.runs.folder import RunFolder, Settings
from launcher.runs.records import Submission

_CONNECT_TIMEOUT = 120
_HANG_TIMEOUT = 180
STEPS = 4


class Order(BaseModel):
    """What the command tells its job, besides the config."""

    launcher: str
    """The version that asked."""
    folders: dict[str, Path]
    """What else the nodes must see, by the config's key."""
    packages: list[str]


class _Surveyed(RootModel[list[NodeFacts]]):
    pass


def nearest(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


@dataclass(frozen=True)
class Scratch:
    path: Path

    @classmethod
    def beside(cls, output: Path) -> "Scratch":
        """On the run folder's file system, and inside it only if there is no other such place."""
        own = nearest(output.resolve())
        around = own.parent if own == output.resolve() else own
        if around.stat().st_dev != own.stat().st_dev or not os.access(around, os.W_OK):
            around = own
        return cls(Path(tempfile.mkdtemp(prefix="launcher-doctor-", dir=around)))

    @property
    def run(self) -> RunFolder:
        """It has the ranks' config, mailboxes and logs. Each engine trains in a run of its own."""
        return RunFolder(self.path)

    @property
    def job_log(self) -> Path:
        return self.run.logs / "job.log"

    @property
    def lock(self) -> Path:
        return self.path / "lock"

    @property
    def written(self) -> Path:
        """Each node writes a folder into it."""
        return self.path / "written"

    @property
    def _checks(self) -> Path:
        return self.path / "checks"

    def fill(self, config: Config, order: Order) -> None:
        for folder in (self.run.logs, self.written, self._checks):
            folder.mkdir()
        self.lock.touch()
        self.run.write("order", order)
        self.run.write("config", Settings(self._settings(config)))
        self.run.write("submission", Submission(stages=["train"]))

    def _settings(self, config: Config) -> dict[str, object]:
        """A run of the tiny model, with the user's cluster, ranks and dtype."""
        engine = config.engine
        patience = engine.connect_timeout
        if "connect_timeout" not in engine.model_fields_set:
            patience = _CONNECT_TIMEOUT
        slurm = None
        if config.slurm:
            slurm = config.slurm.model_dump(mode="json", exclude={"side_jobs", "scrontab"})
            slurm["env"] = secrets.public(config.slurm.env)
        return {
            "output": str(self.path),
            "model": {
                "name": str(self.path / "base"),
                "dtype": config.model.dtype,
                "train_end_token": False,
            },
            "data": {
                "train": str(self.path / "rows.jsonl"),
                "cache": str(self.path / "cache"),
                "shuffle": False,
            },
            "adapter": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
            "train": {
                "steps": STEPS,
                "learning_rate": 2e-3,
                "schedule": "constant",
                "hang_timeout": f"{_HANG_TIMEOUT}s",
            },
            "engine": {"ranks_per_node": engine.ranks_per_node, "connect_timeout": f"{patience}s"},
            "slurm": slurm,
        }

    def order(self) -> Order | None:
        return self.run.read("order", Order)

    def post(self, *checks: Diagnosis) -> None:
        for check in checks:
            # atomic.write_text would bring the folder back after a Ctrl-C has removed it.
            target = self._checks / check.name
            partial = atomic.partial_path(target)
            partial.write_text(check.model_dump_json(), encoding="utf-8")
            partial.replace(target)

    def checks(self) -> dict[str, Diagnosis]:
        # Listing the folder makes NFS look again, where it would remember a name as missing.
        present = {path.name: path for path in self._checks.iterdir()}
        names = (name for name in NEEDS if name in present)
        return {name: Diagnosis.model_validate_json(present[name].read_bytes()) for name in names}

    def post_nodes(self, nodes: list[NodeFacts]) -> None:
        self.run.write("nodes", _Surveyed(nodes))

    def nodes(self) -> list[NodeFacts]:
        return found.root if (found := self.run.read("nodes", _Surveyed)) else []

    def finish(self) -> None:
        (self._checks / "finished").touch()

    def is_finished(self) -> bool:
        return self._checks / "finished" in self._checks.iterdir()

    def remove(self, masked: Callable[[str], str] | None = None) -> Path | None:
        """With `masked`, the logs stay, as that function gives them. Returns where they are."""
        logs = {}
        for log in self.run.logs.glob("*.log"):
            with suppress(OSError):
                if masked and (text := log.read_text(errors="replace")):
                    logs[log.name.removeprefix("train.")] = masked(text)
        shutil.rmtree(self.path, ignore_errors=True)
        if not logs:
            return None
        self.path.mkdir(mode=0o700, exist_ok=True)
        for name, text in logs.items():
            (self.path / name).write_text(text, encoding="utf-8")
        return self.path
