"""Apptainer from conda-forge, and a small image of Debian's packages, with no Slurm in it."""

import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from tests.testbed import cache, debian

# A shell, and the libraries that Python and torch's wheels take from the system.
PACKAGES = (
    "bash dash coreutils libc-bin libstdc++6 libgomp1 "
    "libssl3 libffi8 libsqlite3-0 libbz2-1.0 liblzma5 libuuid1 libexpat1 libcrypt1 zlib1g"
)
ROOT = Path(__file__).parents[2]


class Apptainer(NamedTuple):
    program: Path
    image: Path

    @property
    def prefix(self):
        """The words that run a command in the image, with this Python and this clone in sight."""
        # Debian's own Python lies in /usr, of which the image has its own.
        base = Path(sys.base_prefix)
        python = [base] if base != Path("/usr") else [*base.glob("*/python3*")]
        bound = ",".join(map(str, (*python, sys.prefix, ROOT, cache.FOLDER)))
        # Without --no-privs, root asks for capabilities that a CI container does not have.
        return [str(self.program), "exec", "--no-privs", "--bind", bound, str(self.image)]


def installed():
    def build_image(folder):
        debian.unpack(debian.own_suite(), PACKAGES.split(), files := folder / "files")
        shutil.rmtree(files / "usr" / "share")
        (files / "etc" / "passwd").write_text("root:x:0:0:root:/root:/bin/sh\n")
        (files / "etc" / "group").write_text("root:x:0:\n")
        path = f"PATH={program.parent}:{os.environ['PATH']}"  # for mksquashfs
        cache.output_of("env", path, program, "build", folder / "image.sif", files)
        shutil.rmtree(files)

    program = cache.from_conda_forge("apptainer", "apptainer") / "apptainer"
    image = cache.built("image", (debian.own_suite(), PACKAGES), build_image) / "image.sif"
    return Apptainer(program, image)
