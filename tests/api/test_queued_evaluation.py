"""What `evaluate` stores with the job that it queues."""

import pytest

from launcher.api.workflows import evaluate
from launcher.errors import RunError
from launcher.runs.records import StageRecord
from tests.runs.recorded import recorded


class Quiet:
    say = warn = staticmethod(lambda text: None)


@pytest.mark.parametrize(
    "override",
    [
        "slurm.env.DOOR=swordfish",
        "slurm.side_jobs.env.DOOR=swordfish",
        "slurm.side_jobs={env: {DOOR: swordfish}}",
    ],
)
def test_a_variable_reaches_the_job_but_not_its_arguments(tmp_path, monkeypatch, override):
    data = {"train": "a/b", "eval": "a/c"}
    run = recorded(tmp_path / "run", model={"name": "a/m"}, data=data, slurm={"time": "1h"})
    run.write("train", StageRecord(state="completed"))
    queued = []
    monkeypatch.setattr(evaluate, "model_files", lambda _: None)
    monkeypatch.setattr(evaluate.needs, "memory", lambda *_: 1)
    monkeypatch.setattr(evaluate.jobs, "queue_command", lambda *given, **_: queued.append(given))
    with pytest.raises(RunError, match="without an evaluation"):
        evaluate.evaluate(run.path, [override, "evaluate.generate=3"], None, Quiet)
    [(arguments, resources)] = queued
    assert arguments == ["evaluate", str(run.path), "evaluate.generate=3"]
    assert resources.env == {"DOOR": "swordfish"}
