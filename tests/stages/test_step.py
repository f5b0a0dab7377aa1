"""How a step's end is read. A script stands in for srun."""

import os

import pytest

from launcher.cluster.slurm import SlurmJob
from launcher.config.side_jobs import SideJob
from launcher.stages import step
from tests.runs.recorded import recorded

RUNNING = SlurmJob({"JobState": "RUNNING"})
SRUN = '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nexec "$@"\n'


@pytest.mark.parametrize("wrapper", ["true", "sh -c 'kill -9 $$'; echo cleared up"])
def test_a_wrapper_that_ends_well_does_not_complete_a_stage(tmp_path, monkeypatch, wrapper):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_CPUS_PER_NODE", "1")
    monkeypatch.setattr(step.own_job, "ask", lambda _: RUNNING)
    resources = SideJob(python=["sh", "-c", wrapper])
    outcome = step.carry_out(recorded(tmp_path / "run"), "merge", "1", resources)
    assert outcome.state == "failed"
    assert "the merge step ended with code 0 before its work was done" in outcome.fault.message
