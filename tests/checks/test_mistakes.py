import re
import subprocess
import sys

import pytest

from tests.checks.mistakes import WITH_TORCH, WITHOUT_TORCH, Mistake
from tests.driver import Run

MISTAKES = WITHOUT_TORCH | WITH_TORCH


@pytest.fixture
def project(project, monkeypatch):
    """Slurm's commands may be installed, and must not be run outside the test cluster."""
    monkeypatch.setenv("PATH", str(project))
    return project


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_exits_2_with_its_place_and_cause(name, project, llama, command):
    code, _, said = command(*MISTAKES[name].make(project, llama))
    assert code == 2
    assert re.search(MISTAKES[name].said, said), said
    assert not (project / "run").is_dir()


def test_the_cheap_checks_report_together(project, llama, command):
    mistake = Mistake(
        "", "  max_length: 4096\nengine: {config: zero4}", files={"train.jsonl": "{", "run": ""}
    )
    _, _, said = command(*mistake.make(project, llama))
    places = re.findall(r"^error: \S*?([a-z.]+:\d+)", said, re.MULTILINE)
    assert places == ["run.yaml:1", "run.yaml:8", "train.jsonl:1", "run.yaml:7"]


@pytest.mark.parametrize("name", ["misspelt key", "misspelt role", "base stored quantized"])
def test_a_cheap_mistake_needs_no_torch_and_shows_no_traceback(name, project, llama):
    arguments = MISTAKES[name].make(project, llama)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "launcher", *arguments],
        capture_output=True,
        text=True,
    )
    imported = set(re.findall(r"^import time:.*\| +(\w+)$", done.stderr, re.MULTILINE))
    assert done.returncode == 2
    assert "pydantic" in imported
    assert not imported & {"torch", "transformers", "deepspeed", "peft"}
    assert "Traceback" not in done.stderr


@pytest.mark.slurm
def test_a_mistake_queues_no_job_on_a_real_cluster(cluster, llama, tmp_path):
    run = Run(tmp_path, llama, cluster, slurm={"partition": "batch"}, merge=True)
    before = cluster.run("squeue", "--noheader", "--states=all", "--format=%i").split()
    for override, said in {
        "slurm.partition=btach": r"command line: slurm.partition: .*invalid partition",
        "slurm.nodes=99": r"slurm.*: the cluster refuses",
        "merge.slurm.memory=900T": r"merge.slurm: the cluster refuses the merge job",
        "data.eval=test.jsonl": r"data.eval: .*no such file",
    }.items():
        assert re.search(said, run.cli("submit", run.config, override, code=2))
    after = cluster.run("squeue", "--noheader", "--states=all", "--format=%i").split()
    assert set(after) <= set(before)
    assert not run.path.exists()
