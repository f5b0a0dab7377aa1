"""Where everything of one run lies."""

import itertools
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, RootModel, ValidationError

from launcher import atomic, secrets
from launcher.config import variables
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.migrations import runs as released
from launcher.plugins import Plugins
from launcher.privacy import EVERYONE, Readers
from launcher.runs import moves, stored
from launcher.runs.batching import Batching
from launcher.runs.plan import Plan, Strategy
from launcher.runs.records import Stage, StageRecord, Submission
from launcher.runs.rounds import Rounds

Record = TypeVar("Record", bound=BaseModel)


class Setup(BaseModel):
    """What rank 0 says of an attempt before it loads the model."""

    steps: int
    ranks: int
    dtype: str
    longest_example: int
    choice: Strategy
    estimated_memory: int | None = None
    """What `peak_memory` in the metrics is expected to reach."""
    batching: Batching | None = None
    """What the loaded model proved right. It is added before the first step."""
    kernels: list[str] | None = None
    """Those that are on. They are added with `batching`, and so is `compiled`."""
    compiled: bool = False
    attention: list[str] = []
    """How packed rows are attended to."""
    dequantized: bool = False
    """Whether the base is an FP8 or MXFP4 release."""
    rounds: int | None = None
    at_once: int = 1
    """How many steps run side by side, on different clients."""


class Settings(RootModel[dict[str, Any]]):
    """The config as it was submitted, out of the reach of an edit to config.yaml."""

    @property
    def text(self) -> str:
        return yaml.safe_dump(self.root, sort_keys=False, allow_unicode=True)

    def is_written_as(self, content: bytes) -> bool:
        """libyaml is several times as fast, but writes rare text, such as emoji, in another way."""
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        with suppress(UnicodeError):
            quick = yaml.dump(self.root, Dumper=dumper, sort_keys=False, allow_unicode=True)
            if content == quick.encode():
                return True
        return content == self.text.encode()


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        run = cls(path.absolute())
        if not run.exists():
            if run.record_file("sweep").exists():
                raise InputError(
                    f"{path} is a sweep. Give its winner, {path / 'best'}, or a run in its trials/."
                )
            raise InputError(
                f"{path} is not a run folder. Give the `output` of a submitted config."
            )
        return run

    def exists(self) -> bool:
        """Whether a run was submitted here."""
        if self.read("submission", Submission):
            return True
        lost = self.record_file("submission").exists() or self.record("train").attempts
        return bool(lost and self.read("plan", Plan))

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
        with suppress(InputError, KeyError, TypeError):
            return self.model if self.settings().root["adapter"]["type"] == "none" else self.adapter
        return self.model if self.model.exists() and not self.adapter.exists() else self.adapter

    @property
    def merged(self) -> Path:
        return self.path / "merged"

    @property
    def exports(self) -> Path:
        return self.path / "export"

    @property
    def mined(self) -> Path:
        return self.path / "mined"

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
    def earlier(self) -> Path:
        return self.path / "earlier"

    @property
    def cancel_marker(self) -> Path:
        return self.state / "cancelled"

    def holds(self, output: Path) -> bool:
        """Unlike `exists`, this makes NFS look again, where it remembers a name as missing."""
        return stored.afresh(lambda: output in output.parent.iterdir())

    def is_cancelled(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):  # The run was moved or deleted.
            return self.holds(self.cancel_marker)
        return False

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

    def settings(self) -> Settings:
        if recorded := self.read("config", Settings):
            return recorded
        if found := released.config(self.config_file):
            return Settings(found)
        raise _lost(self.config_file)

    def config(self) -> Config:
        try:
            settings = released.completed(self.settings().root) | {"output": self.path}
            config = self.relocated(Config.model_validate(settings))
        except ValidationError:
            raise _lost(self.submitted_file) from None
        if not config.references:
            return config
        if not (code := self.read("plugins", Plugins)):
            raise _lost(self.record_file("plugins"))
        return config.with_plugins(code.by_key)

    @property
    def submitted_file(self) -> Path:
        """A config file that holds what was submitted, to load with overrides."""
        return stored.intact_copy(self.record_file("config")) or self.config_file

    def config_is_edited(self) -> bool:
        recorded, file = self.read("config", Settings), self.config_file
        return bool(recorded and not (file.is_file() and recorded.is_written_as(file.read_bytes())))

    def plan(self) -> Plan:
        if plan := self.stored_plan():
            return plan
        raise _lost(self.record_file("plan"))

    def stored_plan(self) -> Plan | None:
        plan = self.read("plan", Plan)
        return plan and self.relocated(plan)

    def relocated(self, record: Record) -> Record:
        """With its paths as they are now, if this is a run of a series that was moved."""
        if not moves.is_numbered(self.path):
            return record
        try:
            before = Path(self.settings().root["output"])
        except (InputError, KeyError, TypeError):
            return record
        return moves.relocated(record, before, self.path)

    def submission(self) -> Submission:
        if submission := self.read("submission", Submission):
            return submission
        begun = (s for s in released.STAGES if s == "train" or self.record_file(s).exists())
        records = {str(stage): self.record(stage).model_dump() for stage in begun}
        return Submission.model_validate(released.submission(records, self.logs))

    def record(self, stage: Stage) -> StageRecord:
        return self.read(stage, StageRecord) or StageRecord()

    def store(self, config: Config, plan: Plan) -> None:
        settings = Settings(_storable(config))
        if plugins := config.plugins:
            files = (file.path for one in plugins.values() for file in one.modules.values())
            readers = Readers.of(filter(Path.exists, files), self.record_file("plugins"))
            self.write("plugins", Plugins(by_key=plugins), readers)
        self.write("plan", plan)
        self.write("config", settings)
        atomic.write_text(self.config_file, settings.text)

    def record_file(self, name: str) -> Path:
        return self.state / f"{name}.json"

    def read(self, name: str, kind: type[Record]) -> Record | None:
        return stored.read(self.record_file(name), kind)

    def write(self, name: str, record: BaseModel, readers: Readers = EVERYONE) -> None:
        stored.write(self.record_file(name), record, readers)

    def set_aside(self, path: Path) -> Path:
        """For what is in the way and cannot be proved ours: it is moved, and never deleted."""
        name = path.relative_to(self.path)
        places = (self.earlier / f"replaced-{number}" / name for number in itertools.count(1))
        place = next(place for place in places if not os.path.lexists(place))
        place.parent.mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(path, place))


def checkpoint_at(path: Path) -> tuple[RunFolder, int] | None:
    """The run and the step, if this is `RUN/checkpoints/step-N`. `checkpoints` may be a link."""
    for named in (path.absolute(), path.resolve()):
        run, name = (
            RunFolder(named.parent.parent.resolve()),
            re.fullmatch(r"step-(\d+)", named.name),
        )
        if name and named.parent.name == run.checkpoints.name and run.exists():
            if (step := int(name[1])) not in (steps := run.checkpoint_steps()):
                kept = ", ".join(f"step-{one}" for one in steps) or "none"
                raise InputError(f"{path} does not exist. The run's checkpoints are: {kept}.")
            return run, step
    return None


def _lost(path: Path) -> InputError:
    return InputError(
        f"{path} is missing or damaged, so what this run began with is not known. Restore the "
        "file, or submit with --restart, which sets the run aside and deletes nothing. If a series "
        "serves the run, `rollback`, or give `retrain` another output."
    )


def _storable(config: Config) -> dict[str, Any]:
    kept = {k: v for k, v in config.model_dump(mode="json").items() if v is not None}
    if config.merge and (own := kept["merge"].pop("slurm")):
        # What is left out here is taken from `slurm:`, so it must stay left out.
        assert config.merge.slurm
        kept["merge"]["slurm"] = {
            k: own[k] for k in own if k in config.merge.slurm.model_fields_set
        }
    for section in variables.SECTIONS:
        if "env" in (resources := variables.mapping_at(kept, section)):
            resources["env"] = secrets.public(resources["env"])
    return kept
