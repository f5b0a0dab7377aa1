import shlex
import subprocess
import sys

import pytest
import typer

from launcher.cli.app import _app, main
from launcher.cli.commands import COMMANDS, GROUPS
from launcher.version import __version__
from tests.driver import ROOT


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_its_help_and_its_line_in_the_docs(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    shown = capsys.readouterr().out
    assert "Arguments:" in shown
    assert f"Example:\n    python -m launcher {name} " in shown
    assert f"\n| `{name} " in (ROOT / "docs" / "runs.md").read_text()


@pytest.mark.parametrize("name", COMMANDS)
def test_every_example_can_be_parsed(name):
    command = typer.main.get_command(_app([name], "launcher")).commands[name]
    for example in COMMANDS[name].examples:
        assert any(command.make_context(name, shlex.split(example)).params.values())


def test_the_version_is_shown(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"launcher {__version__}\n"


def test_listing_the_commands_loads_none_of_them():
    command = [sys.executable, "-X", "importtime", "-m", "launcher", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert all(f"{name} {text.summary}" in lines for name, text in COMMANDS.items())
    assert all(f"{title}:" in lines for title in GROUPS)
    imported = {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert "pydantic" not in imported
