import pytest

from launcher.runs.folder import RunFolder
from launcher.runs.plan import Topology
from launcher.runs.records import Attempt, Fault, StageRecord
from launcher.stages.train import _no_progress

KILLED = Fault(kind="killed", message="died")
LIMIT = Fault(kind="stop", message="the job's time limit is near")
PREEMPTED = Fault(kind="stop", message="preempted")


@pytest.mark.parametrize(
    ("history", "gives_up"),
    [
        ([(10, KILLED)] * 2, False),
        ([(10, KILLED)] * 3, True),
        ([(10, None)] * 3, True),
        ([(10, LIMIT)] * 3, True),
        ([(0, KILLED), (10, KILLED), (10, KILLED)], True),
        ([(0, LIMIT), (10, KILLED), (10, KILLED)], False),
        ([(step, KILLED) for step in range(10)], False),
        ([(10, PREEMPTED)] * 20, False),
        ([(10, PREEMPTED)] * 21, True),
    ],
)
def test_retries_are_bounded_only_while_no_step_is_saved(tmp_path, history, gives_up):
    run = RunFolder(tmp_path)
    (run.checkpoints / "step-10").mkdir(parents=True)
    topology = Topology(nodes=1, ranks_per_node=1, gpus=False)
    attempts = [
        Attempt(number=number, job=None, layout=topology, nodes=["a"], from_step=step, fault=fault)
        for number, (step, fault) in enumerate(history, 1)
    ]
    run.write("train", StageRecord(attempts=attempts))
    assert (_no_progress(run, retries=2) is not None) == gives_up
