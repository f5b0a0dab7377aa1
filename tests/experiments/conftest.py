import json

import pytest

from launcher import manifest
from launcher.runs.records import StageRecord
from tests.runs.recorded import STEP, command, recorded
from tests.stages.conftest import login  # noqa: F401

DATA = {"train": "t", "eval": "e"}


def completed(path, *losses, figures=None, **sections):
    """A run with these held-out losses, one for each step."""
    run = recorded(path, steps=0, **{"data": DATA} | sections)
    with run.metrics.open("a") as file:
        for step, loss in enumerate(losses, 1):
            for line in (STEP, {"eval_loss": loss} | (figures or {})):
                print(json.dumps({"step": step} | line), file=file)
    run.adapter.mkdir()
    (run.adapter / "adapter_config.json").write_text("{}")
    manifest.write(run.adapter, "adapter")
    run.write("train", StageRecord(state="completed"))
    return run


@pytest.fixture
def said(capsys):
    def give(*arguments, code=0):
        command(*arguments, code=code)
        return capsys.readouterr()

    return give
