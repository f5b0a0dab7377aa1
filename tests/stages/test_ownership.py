"""`check` and `submit` refuse a folder in which a run would harm the user's files."""

import pytest
import yaml

from launcher.config.schema import Config
from launcher.runs.folder import RunFolder
from launcher.stages.ownership import in_the_way, source_around
from tests import damage
from tests.runs.recorded import command, recorded


@pytest.mark.parametrize("name", ["check", "submit"])
@pytest.mark.parametrize(
    "mine",
    [
        *("state/train.json", "state/plan.json", "state/submission.json", "state", "logs"),
        *("logs/train.log", "config.yaml", "metrics.jsonl", "checkpoints/step-1/a", "adapter/a"),
    ],
)
def test_a_new_run_overwrites_and_adds_to_nothing(tmp_path, capsys, name, mine):
    (file := tmp_path / "out" / mine).parent.mkdir(parents=True)
    file.write_text('{"mine": true}')
    config = {"output": "out", "model": {"name": "./m"}, "data": {"train": "t.jsonl"}}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    before = damage.contents(tmp_path)
    for options in ((), ("--restart",)):
        command(name, tmp_path / "run.yaml", *options, code=2)
        assert f"holds {mine.partition('/')[0]}" in capsys.readouterr().err
    assert damage.contents(tmp_path) == before


def test_other_files_may_share_the_folder(tmp_path):
    for name in ("logs/slurm-7.out", "notes.txt", "model/a", "rounds/a", "tensorboard/a"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    config = recorded(tmp_path / "other").config().model_copy(update={"output": tmp_path})
    assert not in_the_way(RunFolder(tmp_path), config, restart=False)


@pytest.mark.parametrize("name", ["logs/train.log", "logs/merge.log", "metrics.jsonl"])
def test_a_run_adds_to_no_file_behind_a_link(tmp_path, name):
    run = recorded(tmp_path / "run")
    run.logs.mkdir()
    (run.path / name).unlink(missing_ok=True)
    (run.path / name).symlink_to(tmp_path / "thesis.txt")
    assert in_the_way(run, run.config(), restart=False) == [run.path / name]
    assert not in_the_way(run, run.config(), restart=True)


@pytest.mark.parametrize(
    ("source", "output", "refused"),
    [
        ("data", "data", True),
        ("data", "link/runs/a", True),
        ("data/*.jsonl", "data", True),
        ("data/**/*.json", "data/runs/a", True),
        ("data/*.jsonl", "data/runs/a", False),
        ("data/*.csv", "data", False),
        ("data/rows.jsonl", "data", False),
        ("data", "data/.runs/a", False),
        ("data", "data-run", False),
    ],
)
def test_a_runs_own_files_never_become_its_rows(tmp_path, source, output, refused):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.jsonl").touch()
    (tmp_path / "link").symlink_to("data")
    data = {"train": str(tmp_path / source)}
    config = Config(output=tmp_path / output, model={"name": "m"}, data=data)
    assert bool(source_around(config)) == refused
