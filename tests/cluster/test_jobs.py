"""The batch scripts, read as text or run by bash. Nothing here talks to Slurm."""

import subprocess
from pathlib import Path

import pytest

from launcher import secrets, shell
from launcher.cluster import environment, scripts, slurm
from launcher.config.side_jobs import side_job
from launcher.config.slurm import Resources, SlurmConfig

SITE = SlurmConfig.model_validate(
    {
        "partition": "gpu",
        "account": "lab",
        "qos": "high",
        "constraint": "ib&nvlink",
        "time": "1-00:00:30",
        "gpus_per_node": 4,
        "gpu_type": "a100",
        "memory": "64G",
        "sbatch": {"exclusive": True, "mail_type": "END", "gres": "tmp:10G", "hold": False},
        "srun": ["--container-image=/images/a b.sqsh", "--container-mounts /data:/data"],
    }
)


def flags(request):
    lines = scripts.script(request).splitlines()
    return {line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")}


def test_every_resource_reaches_the_train_script():
    request = scripts.JobRequest(
        "a", SITE, Path("/r/train.log"), 2, 4, cpus=4, memory=1, supervises=True
    )
    assert flags(request) == {
        *("partition=gpu", "account=lab", "qos=high", "constraint='ib&nvlink'", "time=1441"),
        *("nodes=2", "ntasks-per-node=4", "cpus-per-task=4", "mem=65536M"),
        *("gres=gpu:a100:4,tmp:10G", "exclusive", "mail-type=END", "requeue", "export=ALL"),
        *("job-name=a", "output=/r/train.log", "open-mode=append", "signal=USR2@0"),
    }


def test_merge_job_is_small_and_keeps_the_sites_settings():
    resources = side_job(SITE, Resources(partition="cpu"))
    request = scripts.JobRequest(
        "m", resources, Path("/r/merge.log"), cpus=2, memory=2**30, after="7"
    )
    asked = flags(request)
    assert {"partition=cpu", "account=lab", "mail-type=END", "mem=1024M", "time=240"} <= asked
    assert {"dependency=afterany:7", "kill-on-invalid-dep=yes", "nodes=1"} <= asked
    assert not [flag for flag in asked if flag.startswith(("gres", "exclusive", "constraint"))]
    assert "'--container-image=/images/a b.sqsh' --container-mounts=/data:/data" in scripts.script(
        request
    )


@pytest.mark.parametrize("text", ["a b", "$(touch x)", "`id`", 'it\'s "so"', "two\nlines", "\\ %"])
def test_environment_values_stay_text(text, tmp_path):
    resources = Resources(env={"NOTE": text}, setup=["NOTE=overridden  # a comment"])
    script = scripts.script(scripts.JobRequest("a", resources, tmp_path / "log"))
    script = script.partition("# command")[0] + 'printf %s "$NOTE"'
    assert subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True) == text


def test_secret_goes_through_the_environment_and_not_the_script():
    env = {"HF_TOKEN": "abc123", "https_proxy": "http://me:abc123@proxy", "MAX_TOKENS": "9"}
    resources = Resources(env=env)
    script = scripts.script(scripts.JobRequest("a", resources, Path("/r/log")))
    assert "abc123" not in script
    assert "export MAX_TOKENS=9" in script
    assert env.items() <= environment.for_sbatch(resources).items()


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("export HF_TOKEN=abc", True),
        ("WANDB_API_KEY='abc' wandb login", True),
        ("hf auth login --token hf_" + "a" * 30, True),
        ("wandb login 0123abcd", True),
        ("tool --token abc", True),
        ("export CACHE=redis://:pa$$word@host", True),
        ("export GITHUB_PAT=abc", True),
        ('hf auth login --token "$HF_TOKEN"', False),
        ("export HF_TOKEN=$(cat ~/.token)", False),
        ('export HF_TOKEN="$MINE"', False),
        ("export HF_TOKEN_PATH=/home/me/token", False),
        ("export TOKENIZERS_PARALLELISM=false", False),
        ("lm_eval --model_args add_bos_token=True,dtype=float32", False),
        ("export PASSWORD=true-grit", True),
    ],
)
def test_secret_in_a_setup_line_is_recognised(line, secret):
    assert secrets.holds_secret(line) == secret


@pytest.mark.parametrize(
    ("line", "complete"),
    [("module load cuda", True), ("if true; then", False), ("cat <<END\nno end", False)],
)
def test_shell_line_is_judged_whatever_the_locale(monkeypatch, line, complete):
    monkeypatch.setenv("LC_ALL", "xx_XX.UTF-8")
    assert shell.is_complete(line) == complete


def test_nothing_of_the_submitting_job_reaches_the_new_one(monkeypatch):
    inherited = ["SLURM_CPU_BIND", "SLURM_MEM_PER_CPU", "SRUN_CPUS_PER_TASK", "SBATCH_PARTITION"]
    inherited += ["LOCAL_RANK", "MASTER_PORT", "CUDA_VISIBLE_DEVICES"]
    kept = ["SLURM_CONF", "SBATCH_ACCOUNT", "HF_HOME"]
    for name in inherited + kept:
        monkeypatch.setenv(name, "x")
    passed = environment.for_sbatch(Resources(partition="gpu"))
    assert [name for name in inherited + kept if name in passed] == kept


@pytest.mark.parametrize(
    ("asked", "gpus"),
    [
        ("gres:gpu", 1),
        ("gres:gpu:2", 2),
        ("gres:gpu:a100", 1),
        ("gres/gpu:a100=8,gres/tmp=5", 8),
        ("gres:tmp:5", 0),
    ],
)
def test_gpus_of_an_allocation_are_read_in_every_spelling(asked, gpus):
    assert slurm.SlurmJob({"TresPerNode": asked}).gpus_per_node == gpus
