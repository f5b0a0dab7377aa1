import shutil

import pytest
import yaml

from launcher.runs.folder import RunFolder
from launcher.runs.records import Fault, StageRecord
from tests.driver import Run
from tests.safety.conftest import Desk
from tests.stages.queued import Login


@pytest.fixture
def login(tmp_path, monkeypatch):
    return Login(tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, llama):
    """One process, which nothing interrupts."""
    run = Run(tmp_path_factory.mktemp("undisturbed"), llama, merge=True)
    run.result = run.submit()
    return run


@pytest.fixture(scope="session")
def _finished(tmp_path_factory, llama):
    desk = Desk(tmp_path_factory.mktemp("finished"), llama)
    settings = yaml.safe_load((desk.folder / "run.yaml").read_text())
    del settings["evaluate"]
    (desk.folder / "run.yaml").write_text(yaml.safe_dump(settings))
    desk.succeed("submit run.yaml")
    desk.keep()
    return desk


@pytest.fixture
def finished(_finished):
    """A desk with a trained and merged `run`, which has the checkpoints of steps 2 and 3."""
    _finished.put_back()
    return _finished


@pytest.fixture
def stopped(finished):
    """That run, as if it had been stopped after step 2. Its adapter is now `unbroken`."""
    run = RunFolder(finished.folder / "run")
    run.adapter.rename(finished.folder / "unbroken")
    for folder in (run.merged, run.checkpoints / "step-3"):
        shutil.rmtree(folder)
    record = run.record("train")
    record.state = "stopped"
    record.fault = record.attempts[-1].fault = Fault(kind="stop", message="cancelled")
    run.write("train", record)
    run.write("merge", StageRecord())
    return finished
