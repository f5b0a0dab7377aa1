"""What `status` and `submit` make of an output that is damaged or gone."""

import json
import shutil

import pytest

from launcher.runs.folder import RunFolder
from launcher.stages import repairs
from tests import damage

pytestmark = pytest.mark.ranks

WEIGHTS = "run/adapter/adapter_model.safetensors"


def status(desk):
    return json.loads(desk.give("status run --json").out)


def refusal(desk):
    before = damage.contents(desk.folder / "run")
    checked, submitted = (desk.give(f"{name} run.yaml") for name in ("check", "submit"))
    assert checked.code == submitted.code == 2
    assert checked.err == submitted.err
    assert damage.contents(desk.folder / "run") == before
    return submitted.err


def test_freeing_disk_leaves_a_run_completed(finished):
    run = finished.folder / "run"
    weights = (run / "merged/model.safetensors").read_bytes()
    for name in ("merged", "checkpoints"):
        shutil.rmtree(run / name)
    now = status(finished)
    assert (now["state"], now["merged"]) == ("completed", None)
    assert f"{run / 'merged'} was deleted." in now["warnings"]
    finished.succeed("submit run.yaml")
    assert (run / "merged/model.safetensors").read_bytes() == weights

    shutil.rmtree(run / "adapter")
    assert status(finished)["state"] == "completed"
    assert "no checkpoint is left" in refusal(finished)
    shutil.rmtree(run / "merged")
    assert status(finished)["error"] == f"{run / 'adapter'} is gone"


def test_a_damaged_adapter_is_published_again_and_kept(finished):
    weights = finished.folder / WEIGHTS
    right = weights.read_bytes()
    damage.zero_inside(weights)
    damaged, now = weights.read_bytes(), status(finished)
    assert now["state"] == "failed"
    assert now["error"].startswith(str(weights))

    (notes := weights.with_name("notes.txt")).write_text("Mine")
    assert "also holds notes.txt" in refusal(finished)
    notes.unlink()
    finished.succeed("submit run.yaml")
    assert weights.read_bytes() == right
    assert (
        finished.folder / "run/earlier/replaced-1/adapter" / weights.name
    ).read_bytes() == damaged
    assert status(finished)["state"] == "completed"


def test_a_broken_merge_is_not_called_completed(finished):
    (settings := finished.folder / "run/merged/config.json").unlink()
    assert status(finished)["error"] == f"{settings} is missing"
    finished.succeed("submit run.yaml")
    assert settings.exists()


def test_what_is_in_the_merges_way_is_refused_before_training(stopped):
    (stopped.folder / "run/merged").mkdir()
    (stopped.folder / "run/merged/model.gguf").write_text("Mine")
    assert "model.gguf" in refusal(stopped)


def test_an_adapter_that_the_run_did_not_finish_is_not_its_result(stopped):
    shutil.copytree(stopped.folder / "unbroken", stopped.folder / "run/adapter")
    assert "has not finished training" in refusal(stopped)


def test_a_run_of_the_first_release_gets_spare_records_but_no_copy_of_a_secret(finished):
    run = RunFolder(finished.folder / "run")
    shutil.rmtree(run.state / ".spare")
    run.record_file("config").unlink()
    with run.config_file.open("a") as file:
        file.write("slurm: {env: {DB_PWD: hunter2}}\n")
    repairs.mend(run)
    assert not [name for name, data in damage.contents(run.path).items() if b"hunter2" in data]
    run.record_file("plan").unlink()
    assert run.plan() and not run.config_is_edited()
