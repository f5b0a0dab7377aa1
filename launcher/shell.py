"""The user's shell commands."""

import os
import subprocess


def strictly(text: str) -> list[str]:
    """The arguments that run it so that any part that fails, also of a pipe, fails the whole."""
    return ["bash", "-e", "-o", "pipefail", "-c", text]


def is_complete(text: str) -> bool:
    # A here-document without its end is only a warning, so anything that bash says counts. With
    # the user's environment it would also complain, say of a locale that this machine lacks.
    bare = {"PATH": os.pathsep.join(os.get_exec_path())}
    done = subprocess.run(["bash", "-n"], input=text.encode(), capture_output=True, env=bare)
    return not done.stderr
