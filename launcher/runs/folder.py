"""Where everything of one run lies."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from launcher import atomic, secrets
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs.plan import Choice, Plan
from launcher.runs.records import Stage, StageRecord, Submission
from launcher.runs.rounds import Rounds

Record = TypeVar("Record", bound=BaseModel)


class Setup(BaseModel):
    """What rank 0 says of an attempt before it loads the model."""

    steps: int
    ranks: int
    dtype: str
    longest_example: int
    choice: Choice
    rounds: int | None = None
    at_once: int = 1
    """How many steps run side by side, on different clients."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        run = cls(path.absolute())
        if not run.exists():
            raise InputError(
                f"{path} is not a run folder. Give the `output` of a submitted config."
            )
        return run

    def exists(self) -> bool:
        return (self.state / "submission.json").exists()

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def result(self) -> Path:
        """What training makes. The config tells which, for a `model/` may be the user's own."""
        with suppress(FileNotFoundError, ValueError, yaml.YAMLError, KeyError, TypeError):
            if yaml.safe_load(self.config_file.read_bytes())["adapter"]["type"] == "none":
                return self.model
        return self.adapter

    @property
    def merged(self) -> Path:
        return self.path / "merged"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def rounds(self) -> Rounds:
        return Rounds(self.path / "rounds")

    @property
    def fedit(self) -> Path:
        return self.path / "fedit"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def state(self) -> Path:
        return self.path / "state"

    @property
    def cancel_marker(self) -> Path:
        return self.state / "cancelled"

    def holds(self, output: Path) -> bool:
        """Unlike `exists`, this makes NFS look again, where it remembers a name as missing."""
        return output in self.path.iterdir()

    def stage_log(self, stage: Stage) -> Path:
        return self.logs / f"{stage}.log"

    def rank_log(self, attempt: int | str, rank: int | str) -> Path:
        return self.logs / f"train.attempt-{attempt}.rank-{rank}.log"

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a checkpoint folder, whether intact or not, oldest first."""
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.checkpoints.glob("*"))
        return sorted(int(name[1]) for name in names if name)

    def saved_step(self) -> int:
        """How many steps a new attempt need not do again."""
        clients = map(RunFolder, self.checkpoints.glob("round-*/*"))
        begun = sum(max(run.checkpoint_steps(), default=0) for run in (self, *clients))
        return begun + self.rounds.steps_saved()

    def config(self) -> Config:
        stored = yaml.safe_load(self.config_file.read_text(encoding="utf-8"))
        return Config.model_validate({**stored, "output": self.path})

    def plan(self) -> Plan:
        return self._required("plan", Plan)

    def submission(self) -> Submission:
        return self._required("submission", Submission)

    def record(self, stage: Stage) -> StageRecord:
        return self.read(stage, StageRecord) or StageRecord()

    def store(self, config: Config, plan: Plan) -> None:
        self.write("plan", plan)
        text = yaml.safe_dump(_storable(config), sort_keys=False, allow_unicode=True)
        atomic.write_text(self.config_file, text)

    def read(self, name: str, kind: type[Record]) -> Record | None:
        path = self.state / f"{name}.json"
        try:
            return kind.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise InputError(f"{path} is damaged, or was written by a newer launcher.") from None

    def write(self, name: str, record: BaseModel) -> None:
        atomic.write_text(self.state / f"{name}.json", record.model_dump_json(indent=2) + "\n")

    def _required(self, name: str, kind: type[Record]) -> Record:
        if (record := self.read(name, kind)) is None:
            raise InputError(f"{self.state / name}.json is missing.")
        return record


def _storable(config: Config) -> dict[str, Any]:
    stored = {k: v for k, v in config.model_dump(mode="json").items() if v is not None}
    if config.merge and (own := stored["merge"].pop("slurm")):
        # What is left out here is taken from `slurm:`, so it must stay left out.
        assert config.merge.slurm
        stored["merge"]["slurm"] = {
            k: own[k] for k in own if k in config.merge.slurm.model_fields_set
        }
    for resources in (stored.get("slurm", {}), stored.get("merge", {}).get("slurm", {})):
        if "env" in resources:
            resources["env"] = secrets.public(resources["env"])
    return stored
