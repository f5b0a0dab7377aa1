"""What each job asks for, and what is made of a real cluster's refusals. Nothing is queued."""

import json
import shutil
from pathlib import Path

import pytest

from launcher.cluster import admission, scripts, slurm
from launcher.cluster.scripts import JobRequest
from launcher.config import side_jobs
from launcher.config.loading import load, load_resources
from launcher.errors import InputError
from launcher.retrain import scheduling
from launcher.retrain.cron import Table
from launcher.runs.folder import RunFolder
from tests.runs.recorded import recorded

GPUS = {"partition": "gpu", "constraint": "big", "gpus_per_node": 4, "gpu_type": "a100"}
GIB = 2**30


@pytest.fixture
def config(tmp_path):
    def loaded(slurm, **sections):
        base = {"output": "run", "model": {"name": "a/b"}, "data": {"train": "a", "eval": "b"}}
        (tmp_path / "run.yaml").write_text(json.dumps(base | {"slurm": slurm} | sections))
        return load(tmp_path / "run.yaml").config

    return loaded


@pytest.fixture
def on(monkeypatch):
    """Gives this process's Slurm commands on a cluster's login node."""

    def enter(cluster):
        command = slurm.command
        monkeypatch.setattr(
            slurm, "command", lambda *a, **k: command(*cluster.on("login"), *a, **k)
        )
        monkeypatch.setattr(shutil, "which", lambda name: name)
        return cluster

    return enter


def job(resources, **estimates):
    return JobRequest("merge", resources, Path("/tmp/never.log"), **estimates)


def flags(request):
    lines = scripts.script(request).splitlines()
    return {line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")}


def places(config):
    kinds = (side_jobs.of_small_job, side_jobs.of_merge, side_jobs.of_evaluation)
    return [(one.partition, one.gpus_per_node) for one in (kind(config) for kind in kinds)]


@pytest.mark.parametrize(
    ("shared", "sections", "small_merge_evaluate"),
    [
        (None, {}, [("gpu", 0), ("gpu", 0), ("gpu", 1)]),
        ({"partition": "cpu"}, {}, [("cpu", 0), ("cpu", 0), ("gpu", 1)]),
        ({"partition": "cpu"}, {"evaluate": {"gpus": 0}}, [("cpu", 0)] * 3),
        ({"partition": "p", "gpus_per_node": 2}, {}, [("p", 2)] * 3),
        (
            None,
            {"merge": {"slurm": {"partition": "p", "gpus_per_node": 1}}},
            [("p", 0), ("p", 1), ("gpu", 1)],
        ),
        (
            {"partition": "cpu"},
            {"merge": {"slurm": {"partition": "p"}}},
            [("cpu", 0), ("p", 0), ("gpu", 1)],
        ),
    ],
)
def test_each_side_job_has_its_place(config, tmp_path, shared, sections, small_merge_evaluate):
    loaded = config(GPUS | {"side_jobs": shared}, **sections)
    assert places(loaded) == small_merge_evaluate
    assert load_resources(tmp_path / "run.yaml").partition == small_merge_evaluate[1][0]


def test_stored_side_jobs_inherit_as_before_and_hold_no_secret(config, tmp_path):
    shared = {"qos": None, "env": {"HF_TOKEN": "s3cr3t"}}
    loaded = config(GPUS | {"qos": "high", "side_jobs": shared})
    plan = recorded(tmp_path / "other").plan()
    (run := RunFolder(loaded.output)).store(loaded, plan)
    stored = side_jobs.of_merge(run.config())
    assert (stored.partition, stored.qos) == ("gpu", None)
    assert "s3cr3t" not in run.config_file.read_text()


@pytest.mark.parametrize(
    ("how", "asked"),
    [("gres", {"gres=gpu:a100:4"}), ("gpus-per-node", {"gpus-per-node=a100:4"}), ("none", set())],
)
def test_gpus_are_requested_in_the_sites_way(config, how, asked):
    found = flags(job(config(GPUS | {"gpu_request": how, "cluster": "west"}).slurm))
    assert {flag for flag in found if flag.startswith(("gres", "gpus"))} == asked
    assert "clusters=west" in found


def test_side_jobs_keep_sruns_container_and_not_its_binding(config):
    binding = ["--gpus-per-task=1", "--gpu-bind", "closest", "-c 7", "--cpu-bind=mask_cpu:0xfe"]
    srun = [*binding, "--container-image", "/gpu.sqsh", "--mpi pmix", "-l"]
    kept = scripts.srun_options(side_jobs.of_merge(config({"srun": srun})))
    assert kept == ["--container-image=/gpu.sqsh", "--mpi=pmix", "-l"]


@pytest.mark.parametrize(
    "settings",
    [
        {"srun": ["apptainer", "exec", "a.sif"]},
        {"srun": "apptainer exec a.sif"},
        {"srun": ["--mpi=pmix", "wrapper"]},
        {"srun": ["--mpi", "pmix", "wrapper"]},
        {"srun": ["--exclusive wrapper"]},
        {"srun": ["--", "-wrapper"]},
        {"srun": ["-l", ":", "wrapper"]},
        {"side_jobs": {"srun": ["wrapper"]}},
        {"python": "apptainer exec a.sif python"},
    ],
)
def test_a_command_is_refused_where_it_does_not_belong(config, settings):
    with pytest.raises(InputError, match=r"\[apptainer, exec, IMAGE, python\]"):
        config(settings)


@pytest.mark.slurm
@pytest.mark.parametrize("form", [["--label", "{}"], ["--unbuffered {}"], ["-l", "{}"]])
def test_a_check_launches_nothing_that_follows_a_switch(config, on, cluster, tmp_path, form):
    on(cluster)
    (command := tmp_path / "command").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    command.chmod(0o755)
    with pytest.raises(InputError, match=r"slurm\.srun: .* belongs in slurm\.python"):
        admission.check_request(config({"srun": [word.format(command) for word in form]}))
    assert not (tmp_path / "ran").exists()


def test_a_scrontab_entry_has_a_queue_of_its_own(config):
    own = {"qos": "cron", "partition": None, "memory": None, "sbatch": {"requeue": True}}
    shared = {"constraint": "cpu"}
    loaded = config(GPUS | {"account": "lab", "side_jobs": shared, "scrontab": own})
    entry = Table("scrontab").entry("key", "@daily", "true", scheduling.scron_options(loaded))
    assert {line.removeprefix("#SCRON --") for line in entry.splitlines()[:-1]} == {
        *("account=lab", "qos=cron", "constraint=cpu", "requeue"),
        *("job-name=run-retrain", "time=60", "output=/dev/null"),
    }


def refusing(condition):
    return f"""
function slurm_job_submit(job, partitions, uid)
  if {condition} then
    slurm.log_user("against the rules")
    return slurm.ERROR
  end
  return slurm.SUCCESS
end
"""


@pytest.mark.slurm
def test_a_side_job_takes_over_what_the_site_demands(config, on, new_cluster):
    node = "CPUs=4 RealMemory=16000 Gres=gpu:a100:4 Features=big"
    rule = refusing("job.features == nil or job.tres_per_node == nil")
    on(new_cluster(node=node, job_submit=rule))
    site = GPUS | {"partition": "batch"}
    request, [warning] = admission.fitted(job(side_jobs.of_merge(config(site)), memory=GIB))
    assert {"constraint=big", "gres=gpu:a100:1", "mem=1024M"} <= flags(request)
    assert "constraint: big and gpus_per_node: 1" in warning
    assert not admission.gpu_build_warnings(request.resources)

    site["side_jobs"] = {"gpus_per_node": 0}
    with pytest.raises(InputError, match=r"slurm\.side_jobs: .* prepare job: .*rules.*=inline"):
        admission.check_request(config(site))
    with pytest.raises(InputError, match="refuses the evaluate job"):
        admission.check_request(config(site, evaluate={"gpus": 0}))
    admission.check_request(config(site | {"side_jobs": "inline"}, merge=True, evaluate=True))


@pytest.mark.slurm
def test_memory_comes_with_the_cpus_or_the_node(config, on, new_cluster):
    partitions = {
        "shared": "Nodes=ALL Default=YES DefMemPerCPU=2000",
        "whole": "Nodes=ALL OverSubscribe=EXCLUSIVE",
    }
    rule = refusing('job.partition ~= "whole" and job.min_mem_per_node ~= nil')
    settings = {"SelectTypeParameters": "CR_CPU_Memory"}
    on(new_cluster(partitions=partitions, job_submit=rule, settings=settings))

    def fitted(memory, **site):
        request = job(side_jobs.of_merge(config(site)), cpus=2, memory=memory * GIB)
        request, warnings = admission.fitted(request)
        return {f for f in flags(request) if f.startswith(("mem", "cpus"))}, warnings

    assert fitted(5) == fitted(5, sbatch={"mem": False}) == ({"cpus-per-task=3"}, [])
    assert fitted(5, partition="whole") == ({"cpus-per-task=2", "mem=0M"}, [])
    asked, [warning] = fitted(12)
    assert asked == {"cpus-per-task=2"}
    assert "raise cpus_per_task" in warning and "and memory" not in warning


@pytest.mark.slurm
def test_a_drained_node_is_no_mistake(config, on, new_cluster):
    cluster = on(new_cluster())
    cluster.run("scontrol", "update", "NodeName=node2", "State=DRAIN", "Reason=test")
    loaded = config({"nodes": 2})
    admission.check_request(loaded)
    request, [warning] = admission.fitted(job(loaded.slurm, nodes=2, cpus=2, memory=GIB))
    assert "may wait" in warning
    assert {"cpus-per-task=2", "mem=1024M"} <= flags(request)
    for never in ({"memory": "900T"}, {"gpus_per_node": 3}, {"cpus_per_task": 5}, {"nodes": 3}):
        with pytest.raises(InputError, match="the cluster refuses the train job"):
            admission.check_request(config(never))
    admission.check_request(config({"nodes": 2, "gpus_per_node": 2, "gpu_type": "absent"}))
