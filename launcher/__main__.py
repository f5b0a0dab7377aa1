"""The two ways to give a command: `python -m launcher`, and the `launcher` script."""

import sys
from pathlib import Path

from launcher import interrupts


def console() -> None:
    # `python -m` lets a config name a module in the working directory, and so must the script.
    if not sys.flags.safe_path:
        sys.path.append("")
    _main(Path(sys.argv[0]).name)


def _main(program: str) -> None:
    with interrupts.quiet():
        from launcher.cli.app import main

        main(program=program)


if __name__ == "__main__":
    _main("python -m launcher")
