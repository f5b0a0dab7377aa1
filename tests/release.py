"""The code of the last release, from the project's git history."""

import subprocess

from tests.conftest import leave_out
from tests.driver import ROOT

COMMIT = "29ffab0"


def unpacked(folder):
    """A folder for `PYTHONPATH`, which comes before the installed package, editable or not."""
    command = ["git", "archive", COMMIT, "launcher"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        leave_out(f"the tests of an earlier release (git does not have {COMMIT})")
    (source := folder / "release").mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=source, check=True)
    # Imports that found today's package would make these tests pass and show nothing.
    rank = source / "launcher" / "stages" / "rank.py"
    witness = f"open({str(source / 'witness')!r}, 'w').write(__import__('launcher').__file__)\n"
    rank.write_text(witness + rank.read_text())
    # There, importing bitsandbytes may ask the hub for a kernel.
    with (source / "launcher" / "__init__.py").open("a") as package:
        package.write("\n__import__('os').environ.setdefault('HF_HUB_OFFLINE', '1')\n")
    return source


def has_trained(source):
    """Whether a rank has run that code."""
    witness = source / "witness"
    return witness.exists() and witness.read_text() == str(source / "launcher" / "__init__.py")
