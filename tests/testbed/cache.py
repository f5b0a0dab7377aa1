"""Programs that are fetched or built once, for all clones and all test processes."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

FOLDER = Path(os.environ.get("LAUNCHER_TESTBED_CACHE", "/var/cache/launcher-testbed"))


def built(name, recipe, build):
    """The folder that `build` has filled. Another `recipe` gives another folder.

    It is built in place, because the programs in it hold its path.
    """
    folder = FOLDER / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    if not (whole := folder / "whole").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with (FOLDER / f"{folder.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not whole.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                build(folder)
                whole.touch()
    return folder


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{done.args}:\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}"
    return done.stdout.strip()


def from_conda_forge(name, package):
    """The folder with the package's programs, in a prefix of its own."""

    def build(folder):
        place = ("--root-prefix", folder / "mamba", "--prefix", folder / "env")
        channel = ("--override-channels", "--channel", "conda-forge")
        output_of("micromamba", "create", "--yes", *place, *channel, package)
        shutil.rmtree(folder / "mamba")

    return built(name, package, build) / "env" / "bin"
