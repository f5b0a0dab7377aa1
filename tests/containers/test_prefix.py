"""Entering `slurm.python` on the login node. Nothing here needs Slurm, or imports torch."""

import os
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import psutil
import pytest

from launcher import install
from launcher.cluster import prefix
from launcher.config.slurm import Resources
from launcher.errors import InputError, RunError
from launcher.version import __version__
from tests import testbed
from tests.containers.conftest import LoginRun, runtime
from tests.driver import ROOT
from tests.testbed import wait_until

OURS = ["env", f"PYTHONPATH={ROOT}", sys.executable]


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setattr(install, "missing", lambda *_: ["torch"])


def call(work=os.getpid, paths=None, warn=None, **settings):
    return prefix.call(Resources(**settings), work, "trying", paths or {}, warn)


def test_small_install_is_the_whole_one_less_the_large_libraries():
    whole, login = (tomllib.loads((ROOT / f / "pyproject.toml").read_text()) for f in ("", "login"))
    needed = whole["project"]["dependencies"]
    light = [one for one in needed if not one.startswith(install.LARGE)]
    assert login["project"]["dependencies"] == light
    for key in ("requires-python", "scripts"):
        assert login["project"][key] == whole["project"][key]
    ours, theirs = (p["tool"]["hatch"]["build"]["targets"]["wheel"] for p in (login, whole))
    files = {"launcher": "launcher"} | theirs["force-include"]
    assert ours["force-include"] == {f"../{source}": place for source, place in files.items()}


def test_work_runs_behind_setup_and_env_and_allocates_nothing(tmp_path, capsys):
    site = runtime(tmp_path / "image")
    (tmp_path / "image" / "srun").write_text("#!/bin/sh\ntouch allocated\n")
    (tmp_path / "image" / "srun").chmod(0o755)
    site["setup"] += ["echo a banner; cat", "srun hostname"]
    site["env"]["HF_TOKEN"] = "$(not) a command"
    assert call(partial(os.getenv, "HF_TOKEN"), **site) == "$(not) a command"
    assert not (tmp_path / "allocated").exists()
    large = [Path(f"/{number}") for number in range(5_000)]
    assert call(partial(list, large), **site) == large
    call(partial(print, "it was said"), **site)
    said = capsys.readouterr()
    assert not said.out
    assert "it was said" in said.err


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"python": ["no-runtime", "python"]}, "exited with 127 .* no-runtime: not found"),
        ({"python": ["sh", "-c", "echo FATAL: no image >&2; exit 255"]}, "255 .* FATAL: no image"),
        ({"python": OURS, "setup": ["true", "no-module load"]}, "entry 2 .* no-module: command"),
        ({"python": ["sh", "-c", '"$@" </dev/null', "sh", *OURS]}, "its standard input"),
    ],
)
def test_prefix_that_fails_here_stops_only_a_small_install(settings, cause, request):
    warnings = []
    assert call(warn=warnings.append, **settings) == os.getpid()
    request.getfixturevalue("without_torch")
    with pytest.raises(InputError, match=cause) as refusal:
        call(**settings)
    assert warnings[0].startswith(str(refusal.value).partition(" If it works only")[0])


@pytest.mark.parametrize(
    "settings",
    [{"python": "python3", "srun": ["--container-image=x"]}, {"srun": ["--environment", "x"]}],
)
def test_image_of_srun_is_not_entered_on_the_login_node(settings, request, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert call(warn=pytest.fail, **settings) == os.getpid()
    request.getfixturevalue("without_torch")
    with pytest.raises(InputError, match="can be entered only in a job"):
        call(**settings)


def test_setup_of_a_single_word_is_still_left_to_the_job(tmp_path):
    assert call(python="python3", setup=["touch ran"], warn=pytest.fail) == os.getpid()
    assert not (tmp_path / "ran").exists()


def test_wrong_image_is_refused_even_by_a_whole_install(tmp_path, small):
    def refusal(*python):
        with pytest.raises(InputError) as error:
            call(python=list(python))
        return str(error.value)

    assert "has no module launcher" in refusal(sys.executable, "-S")
    assert "lacks torch" in refusal(str(small))
    assert "does not pass the environment" in refusal("env", "-i", *OURS)
    assert "must not start with srun" in refusal("srun", "python")

    package = tmp_path / "other" / "launcher"
    (package / "cluster").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "__main__.py").write_text("print('launcher 0.1.0')")
    other = ("env", f"PYTHONPATH={package.parent}", sys.executable)
    assert f"has launcher 0.1.0, but this is launcher {__version__}" in refusal(*other)
    (package / "__init__.py").write_text(f"__path__.append({str(ROOT / 'launcher')!r})")
    (package / "version.py").write_text("__version__ = '9.0'")
    assert f"has launcher 9.0, but this is launcher {__version__}" in refusal(*other)


@pytest.mark.skipif(os.geteuid() or testbed.what_is_missing(), reason="mounting needs root")
def test_folder_that_the_image_has_one_of_its_own_of_is_named(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    hiding = 'mount -t tmpfs own "$0" && mkdir "$0/model" && exec "$@"'
    python = ["unshare", "--mount", "sh", "-c", hiding, str(scratch), *OURS]
    paths = {scratch / "runs/a": "output", scratch / "model": "model.name", tmp_path: "data.train"}
    with pytest.raises(InputError) as error:
        call(paths=paths, python=python)
    output, model = error.value.problems
    assert output.startswith(f"output: slurm.python does not see {scratch}. Bind it")
    assert model.startswith(f"model.name: {scratch}/model is there only inside")


def test_death_behind_the_prefix_is_an_error_and_not_a_reason_to_work_here():
    with pytest.raises(RunError, match="The process that was trying exited with 3"):
        call(partial(os._exit, 3), python=OURS)


def test_work_does_not_outlive_a_killed_command(tmp_path):
    work = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(600)"
    script = (
        "from functools import partial; from launcher.cluster import remote; import os\n"
        f"remote.call({OURS!r}, os.environ, partial(exec, {work!r}), 'sleeping')"
    )
    with subprocess.Popen([*OURS, "-c", script]) as command:
        file = tmp_path / "pid"
        far_side = psutil.Process(int(wait_until(lambda: file.exists() and file.read_text(), "it")))
        command.kill()
    wait_until(lambda: not far_side.is_running() or far_side.status() == "zombie", "its end", 20)


def test_small_install_says_what_it_cannot_do(tmp_path, small):
    run = LoginRun(small, tmp_path, tmp_path)
    for command in ("submit", "prepare"):
        said = run.cli(command, run.config, code=2)
        assert "needs torch, which is not installed here" in said
        assert "slurm.python" in said
    assert not run.path.exists()
