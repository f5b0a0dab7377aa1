"""The installed package, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

import launcher
from tests.driver import ROOT, Run

pytestmark = pytest.mark.ranks


def call(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the project's files."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "dist")
    folder = tmp_path / "source"
    folder.mkdir()
    for name in ("launcher", "ds_configs", "slurm/sites"):
        shutil.copytree(ROOT / name, folder / name, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(source):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        call("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


def installed(folder, requirement):
    """The interpreter of a new environment that borrows our dependencies, but not our checkout."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    python = folder / "bin" / "python"
    # A folder named in a .pth file is importable, but its own .pth files are not followed.
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    call(python, "-m", "pip", "install", *options, requirement, cwd=folder)
    where = call(python, "-c", "import launcher; print(launcher.__file__)", cwd=folder)
    assert where.startswith(os.fspath(folder))
    return python


@pytest.fixture(autouse=True)
def no_checkout_on_the_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def run_main_job(python, run):
    command = run.start(python, "-m", "launcher", "submit", run.config, "--wait", "--json")
    assert json.loads(run.finish(command))["state"] == "completed"
    assert (run.path / "merged" / "model.safetensors").exists()


# It has no `__main__` guard, as few users' scripts have.
SCRIPT = """
import json, sys
import launcher

plan = launcher.check("run.yaml", {"train.steps": 3})
run = launcher.submit("run.yaml", {"train.steps": 3})
queued = run.status().state
ended = run.wait().state
steps = [line["step"] for line in run.metrics() if "loss" in line]
found = [plan.steps, plan.engine, queued, ended, steps, str(run.merged), "torch" in sys.modules]
print(json.dumps(found))
"""


@pytest.mark.slurm
def test_a_script_runs_the_main_job_on_slurm_from_a_wheel(tmp_path, source, llama, cluster):
    python = installed(tmp_path / "venv", wheel(source))
    shutil.rmtree(source)
    assert list(python.parents[1].glob("lib/*/site-packages/launcher/py.typed"))
    sections = {"engine": {"config": "zero3"}, "slurm": {"nodes": 1}, "merge": True}
    run = Run(tmp_path, llama, cluster, **sections)
    (tmp_path / "script.py").write_text(SCRIPT)
    planned, engine, queued, *rest = json.loads(run.finish(run.start(python, "script.py")))
    assert (planned, engine) == (3, "zero3")
    assert queued in ("pending", "running")
    assert rest == ["completed", [1, 2, 3], str(run.path / "merged"), False]
    assert set(run.jobs()) == {"train", "merge"}

    command = python.with_name("launcher")
    assert call(command, "--version") == f"launcher {launcher.__version__}\n"
    assert call(command, "status", "--help").startswith("Usage: launcher status ")


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.parametrize("form", [wheel, git_url])
def test_installed_package_runs_the_main_job_on_slurm(tmp_path, source, llama, cluster, form):
    python = installed(tmp_path / "venv", form(source))
    shutil.rmtree(source)
    sections = {"engine": {"config": "zero3"}, "slurm": {"nodes": 2}, "merge": True}
    run_main_job(python, Run(tmp_path, llama, cluster, steps=2, **sections))
