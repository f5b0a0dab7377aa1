import pytest

from launcher import InputError, plugins
from launcher.runs.folder import RunFolder
from launcher.runs.records import Submission
from launcher.stages.settings import load_run

FIRST, EDITED = "def watch(event): pass\n", "def watch(event): print(event)\n"


@pytest.fixture
def run(tmp_path):
    """As much of a run as loading its config looks at."""
    (tmp_path / "mine.py").write_text(FIRST)
    (tmp_path / "run.yaml").write_text(
        "output: run\nmodel: {name: org/base}\ndata: {train: a.jsonl}\ncallbacks: [mine.py:watch]"
    )
    folder = RunFolder(tmp_path / "run")
    folder.store(load_run(tmp_path / "run.yaml").config, plan=plugins.Plugins())
    folder.write("submission", Submission(stages=["train"]))
    return folder


def source(*arguments, **options):
    plugin = load_run(*arguments, **options).config.plugins["callbacks.0"]
    return plugin.modules[plugin.module].text


def test_a_runs_own_config_is_loaded_with_its_stored_plugins(run, tmp_path):
    (tmp_path / "mine.py").unlink()
    assert source(run.config_file) == source(run.submitted_file) == FIRST
    with pytest.raises(InputError, match="there is no file"):
        source(tmp_path / "run.yaml")


def test_a_restart_or_an_override_reads_the_users_file_again(run, tmp_path):
    (tmp_path / "mine.py").write_text(EDITED)
    assert source(run.config_file) == FIRST
    assert source(run.config_file, restart=True) == EDITED
    assert source(run.config_file, [f"callbacks=[{tmp_path}/mine.py:watch]"]) == EDITED
