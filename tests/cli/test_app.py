import subprocess
import sys

import pytest

from launcher.cli.app import main
from launcher.cli.commands import COMMANDS
from tests.driver import ROOT


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_its_help_and_its_line_in_the_docs(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert "Arguments:" in capsys.readouterr().out
    assert f"\n| `{name} " in (ROOT / "docs" / "runs.md").read_text()


def test_listing_the_commands_loads_none_of_them():
    command = [sys.executable, "-X", "importtime", "-m", "launcher", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(f"\n  {name} " in done.stdout for name in COMMANDS)
    imported = {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert "pydantic" not in imported
