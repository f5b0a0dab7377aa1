"""Every site file gives jobs that a Slurm with that site's rules accepts."""

import json
import subprocess

import pytest

from launcher.checks.plan import check
from launcher.cluster import scripts, topology
from launcher.config import sites
from launcher.config.loading import load
from launcher.stages import requests, table
from tests.cluster.site_rules import GENERIC, SITES
from tests.driver import Run

slow = pytest.mark.slow
EVERY_STAGE = {"merge": True, "evaluate": {}, "train": {"batch_size": 16}}


def jobs(folder, model, extends, overrides):
    """Each stage's request as it is first made, before any concession to the cluster."""
    run = Run(folder, model, extends=extends, **EVERY_STAGE)
    for suffix in ("sif", "sqsh", "toml"):
        (folder / f"image.{suffix}").touch()
    config = load(run.config, ["slurm.nodes=2", *overrides]).config
    here = config.model_copy(update={"slurm": config.slurm.model_copy(update={"python": None})})
    report = check(here, topology=topology.planned(here))
    return {stage: requests.request(stage, config, report) for stage in table.names()}


def sbatch(cluster, request):
    """Held, because the site's modules and images are not here."""
    words = [*cluster.on("login"), "sbatch", "--parsable", "--hold"]
    return subprocess.run(words, input=scripts.script(request), capture_output=True, text=True)


def assert_accepted(cluster, wanted):
    for stage, request in wanted.items():
        answer = sbatch(cluster, request)
        assert answer.returncode == 0, f"{stage}: {answer.stderr}\n{scripts.script(request)}"
        job = cluster.job(answer.stdout.strip())
        # A held job is not tried against all limits.
        tried = [*cluster.on("login"), "sbatch", "--test-only"]
        answer = subprocess.run(
            tried, input=scripts.script(request), capture_output=True, text=True
        )
        assert answer.returncode == 0, f"{stage}: {answer.stderr}"
        if stage == "train":
            gpus = int(job["TresPerNode"].replace("=", ":").rpartition(":")[2])
            assert f"{gpus}" == cluster.site.by_node["node1"].split("Gres=")[1].split()[0][-1]
            assert job["NumTasks"] == str(2 * gpus)


def test_every_shipped_file_has_its_rules_here():
    assert sites.shipped().keys() == SITES.keys() | GENERIC.keys()


@pytest.mark.slurm
@pytest.mark.parametrize("accounting", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("name", SITES)
def test_a_site_accepts_its_files_jobs_and_refuses_plain_ones(
    tmp_path, llama, new_cluster, monkeypatch, name, accounting
):
    monkeypatch.chdir(tmp_path)
    rules = SITES[name]
    cluster = new_cluster(**rules.cluster(accounting))
    assert_accepted(cluster, jobs(tmp_path, llama, name, rules.answers))
    plain = jobs(tmp_path, llama, [], [rules.answers[0], "slurm.gpus_per_node=4", "slurm.time=20h"])
    assert sbatch(cluster, plain["train"]).returncode


@pytest.mark.slurm
@pytest.mark.parametrize("name", GENERIC)
def test_a_generic_file_adds_its_image_to_every_job(
    tmp_path, llama, new_cluster, monkeypatch, name
):
    monkeypatch.chdir(tmp_path)
    rules = SITES["leonardo"]
    wanted = jobs(tmp_path, llama, ["leonardo", name], rules.answers + GENERIC[name])
    assert_accepted(new_cluster(**rules.cluster(False)), wanted)
    for request in wanted.values():
        assert f"{tmp_path}/image." in str([request.resources.python, request.resources.srun])


@slow
@pytest.mark.slurm
@pytest.mark.parametrize("name", ["perlmutter", "leonardo", "jean-zay", "alliance", "frontier"])
def test_check_has_nothing_to_concede_at_a_site(tmp_path, llama, new_cluster, name):
    rules = SITES[name]
    run = Run(tmp_path, llama, new_cluster(**rules.cluster(False)), extends=name, **EVERY_STAGE)
    said = json.loads(run.cli("check", run.config, "--json", *rules.answers))
    assert [text for text in said["warnings"] if "the cluster" in text] == []
