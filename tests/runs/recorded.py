"""Run folders that are only recorded, and commands given in this process."""

import json
import shutil

import pytest

from launcher.artifacts.pinned import PinnedModel
from launcher.cli.app import main
from launcher.config.engine_request import EngineRequest
from launcher.config.schema import Config
from launcher.runs.folder import RunFolder
from launcher.runs.plan import PinnedData, Plan
from launcher.runs.records import Fault, StageRecord, Submission
from launcher.runs.size import ModelSize
from launcher.version import __version__

STEP = {"loss": 2.0, "tokens": 10, "seconds": 0.5}


def recorded(path, steps=3, **sections):
    """A run that was stopped after so many steps."""
    run = RunFolder(path)
    config = Config(output=path, **{"model": {"name": "m"}, "data": {"train": "t"}} | sections)
    plan = Plan(
        launcher_version=__version__,
        model=PinnedModel(name="m", revision=None, path=path.parent / "m", fingerprint="0"),
        data=PinnedData(fingerprints={}, cache=path.parent / "cache"),
        engine=EngineRequest(),
        size=ModelSize(
            parameters=1, trainable=1, largest_layer=1, layers=1, hidden=1, vocabulary=1
        ),
    )
    run.store(config, plan)
    run.write("train", StageRecord(state="stopped", fault=Fault(kind="stop", message="cancelled")))
    run.write("submission", Submission(stages=["train"]))
    lines = [{"step": 0, "eval_loss": 3.0}, *({"step": n + 1} | STEP for n in range(steps))]
    run.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return run


def as_released(run):
    """Without what 29ffab0 did not write."""
    shutil.rmtree(run.state / ".spare")
    run.record_file("config").unlink()
    return run


def command(*arguments, code=0):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    assert ended.value.code == code
