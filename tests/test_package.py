"""The installed package, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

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
    for name in ("launcher", "ds_configs"):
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


def run_main_job(python, run):
    command = run.start(python, "-m", "launcher", "submit", run.config, "--wait", "--json")
    assert json.loads(run.finish(command))["state"] == "completed"
    assert (run.path / "merged" / "model.safetensors").exists()


def test_wheel_runs_the_main_job_with_a_preset(tmp_path, source, llama):
    python = installed(tmp_path / "venv", wheel(source))
    shutil.rmtree(source)
    run_main_job(python, Run(tmp_path, llama, steps=2, engine={"config": "zero3"}, merge=True))


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.parametrize("form", [wheel, git_url])
def test_installed_package_runs_the_main_job_on_slurm(tmp_path, source, llama, cluster, form):
    python = installed(tmp_path / "venv", form(source))
    shutil.rmtree(source)
    sections = {"engine": {"config": "zero3"}, "slurm": {"nodes": 2}, "merge": True}
    run_main_job(python, Run(tmp_path, llama, cluster, steps=2, **sections))
