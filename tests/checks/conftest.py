import pytest

from launcher.cli.app import main
from tests import tiny

CONFIG = """output: run
model:
  name: {model}
data:
  train: train.jsonl
  cache: cache
"""
"""Six lines, so that what a test adds starts at line 7."""


@pytest.fixture
def project(tmp_path, monkeypatch, llama):
    """The working directory, with a run.yaml that passes."""
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "train.jsonl", tiny.rows(20))
    (tmp_path / "run.yaml").write_text(CONFIG.format(model=llama))
    return tmp_path


@pytest.fixture
def command(capsys):
    """Run a command in this process, and return its exit code, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as raised:
            main(list(arguments))
        return raised.value.code, *capsys.readouterr()

    return run
