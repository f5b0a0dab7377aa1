"""Where everything of one run lies."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import BaseModel

from launcher import atomic
from launcher.config.schema import Config
from launcher.runs.plan import Choice, Plan

Record = TypeVar("Record", bound=BaseModel)


class Setup(BaseModel):
    """What rank 0 says of an attempt before it loads the model."""

    steps: int
    ranks: int
    dtype: str
    longest_example: int
    choice: Choice


@dataclass(frozen=True)
class RunFolder:
    path: Path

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
    def merged(self) -> Path:
        return self.path / "merged"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def state(self) -> Path:
        return self.path / "state"

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a checkpoint folder, whether intact or not, oldest first."""
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.checkpoints.glob("*"))
        return sorted(int(name[1]) for name in names if name)

    def config(self) -> Config:
        stored = yaml.safe_load(self.config_file.read_text(encoding="utf-8"))
        return Config.model_validate({**stored, "output": self.path})

    def plan(self) -> Plan:
        return Plan.model_validate_json((self.state / "plan.json").read_bytes())

    def store(self, config: Config, plan: Plan) -> None:
        self.write("plan", plan)
        text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        atomic.write_text(self.config_file, text)

    def read(self, name: str, kind: type[Record]) -> Record | None:
        try:
            return kind.model_validate_json((self.state / f"{name}.json").read_bytes())
        except FileNotFoundError:
            return None

    def write(self, name: str, record: BaseModel) -> None:
        atomic.write_text(self.state / f"{name}.json", record.model_dump_json(indent=2) + "\n")
