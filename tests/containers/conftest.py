"""A login node's small install, and a stand-in for a container runtime."""

import json
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement

from tests.driver import ROOT, Run
from tests.stages.conftest import undisturbed  # noqa: F401


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The Python of a venv that has the wheel of ./login, what that requires, and nothing else."""
    folder = tmp_path_factory.mktemp("small")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, check=True, cwd=ROOT / "login", capture_output=True)
    packages = next(folder.glob("lib/*/site-packages"))
    ZipFile(next(folder.glob("*.whl"))).extractall(packages)
    waiting = [metadata.PathDistribution(next(packages.glob("*.dist-info")))]
    while waiting:
        for wanted in map(Requirement, waiting.pop().requires or ()):
            if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
                continue
            ours = metadata.distribution(wanted.name)
            names = {file.parts[0] for file in ours.files} - {"..", "__pycache__"}
            if new := [name for name in names if not (packages / name).exists()]:
                waiting.append(ours)
            for name in new:
                (packages / name).symlink_to(Path(ours.locate_file(name)))
    return folder / "bin" / "python"


class LoginRun(Run):
    """A run whose commands are all given with the small install."""

    def __init__(self, python, *arguments, **sections):
        super().__init__(*arguments, **sections)
        self.python = python
        self.environment["PYTHONPATH"] = ""

    def launch(self, *arguments, **options):
        return self.start(self.python, "-m", "launcher", *arguments, **options)

    def cli(self, *arguments, code=0, **options):
        return self.finish(self.launch(*arguments, **options), code)

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options))


def runtime(folder):
    """Writes `folder/runtime`, which notes its calls in `folder/calls`, and gives the config.

    As at a site, only `setup` puts it on the PATH. It needs a variable, hides Slurm's commands,
    and stays as the parent of Python. Modules in `folder` are installed only behind it.
    """
    folder.mkdir()
    (folder / "runtime").write_text(
        "#!/bin/sh\n"
        ': "${IMAGE_MODE:?}"\n'
        f'echo "$*" >> {shlex.quote(str(folder / "calls"))}\n'
        f'PATH=/nowhere PYTHONPATH={shlex.quote(f"{ROOT}:{folder}")} "$@"\n'
        "exit $?\n"
    )
    (folder / "runtime").chmod(0o755)
    return {
        "python": ["runtime", sys.executable],
        "setup": [f"PATH={shlex.quote(str(folder))}:$PATH"],
        "env": {"IMAGE_MODE": "on"},
    }
