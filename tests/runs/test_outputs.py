"""A run's adapter, merge and report: damage is noticed, and edits and others' files stay."""

import os
import shutil

import pytest
import yaml

from launcher import manifest
from launcher.errors import InputError
from launcher.merging import inputs, stage
from launcher.runs import result, seal
from launcher.runs.folder import RunFolder
from launcher.series import pruning
from launcher.series.folder import Series
from tests import damage, release
from tests.driver import Run
from tests.runs.recorded import as_released
from tests.safety.conftest import Desk

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module")
def _desk(tmp_path_factory, llama):
    desk = Desk(tmp_path_factory.mktemp("outputs"), llama)
    desk.succeed("submit run.yaml", "report run")
    desk.keep()
    return desk


@pytest.fixture
def desk(_desk):
    _desk.put_back()
    return _desk


@pytest.fixture
def run(desk):
    return RunFolder(desk.folder / "run")


@pytest.mark.parametrize("listed", [True, False], ids=["manifest", "none"])
@pytest.mark.parametrize("harm", damage.KINDS)
def test_each_damaged_file_of_an_adapter_is_named(desk, run, harm, listed):
    names = list(manifest.names(run.adapter))
    names.remove("README.md")  # The card is the user's to edit or delete.
    # Without a manifest nothing says that there was one, as only some tasks have it.
    if not listed and harm is damage.remove:
        names.remove("generation_config.json")
    for name in names:
        desk.put_back()
        if not listed:
            (run.adapter / manifest.NAME).unlink()
        assert result.damage(run) is None
        harm(run.adapter / name)
        with pytest.raises(InputError, match=name):
            inputs.find_adapter(str(run.path))
    assert len(names) >= 5


def test_damaged_weights_are_neither_scored_nor_merged_but_a_sound_checkpoint_is(desk, run):
    for folder in (run.adapter, run.checkpoints / "step-2"):
        damage.zero_inside(folder / "adapter_model.safetensors")
    for command in ("evaluate run", "merge run --output new", "merge run/checkpoints/step-2"):
        done = desk.give(command)
        assert (done.code, "no longer holds the weights" in done.err) == (2, True), str(done)
    desk.succeed("merge run/checkpoints/step-3")


def test_an_edited_template_is_merged_anew_also_where_a_checkpoint_borrows_it(desk, run):
    desk.succeed("merge run/checkpoints/step-2")
    assert stage.is_done(run, run.config())
    template = run.adapter / "chat_template.jinja"
    template.write_text("{% generation %}Hello{% endgeneration %}" + template.read_text())
    assert not stage.is_done(run, run.config())
    desk.succeed("submit run.yaml", "merge run/checkpoints/step-2 --replace")
    for name in ("merged", "step-2-merged"):
        assert (run.path / name / template.name).read_text() == template.read_text()


def test_the_stage_completes_cut_weights_but_overwrites_no_others(run):
    weights = run.merged / "model.safetensors"
    whole = weights.read_bytes()
    for content in (b"my own model", whole[:-1] + bytes([whole[-1] ^ 1])):
        weights.write_bytes(content)
        with pytest.raises(InputError, match=r"model\.safetensors no longer holds"):
            stage.merge_run(run)
        assert weights.read_bytes() == content
    os.truncate(weights, 100)
    stage.merge_run(run)
    assert weights.read_bytes() == whole


def test_the_stage_replaces_only_its_own_runs_merge_behind_a_link(desk, run):
    scratch = run.merged.rename(desk.folder / "scratch")
    run.merged.symlink_to(scratch)
    desk.succeed("submit run.yaml merge.dtype=bfloat16")
    assert run.merged.is_symlink()
    assert '"bfloat16"' in (scratch / "config.json").read_text()

    shutil.copytree(run.checkpoints / "step-2", desk.folder / "other")
    desk.succeed("merge other --output scratch --replace")
    with pytest.raises(InputError, match="holds a merge that is not of"):
        stage.refuse_obstacles(run, run.config())
    run.adapter.rename(desk.folder / "as-if-untrained")
    with pytest.raises(InputError, match="holds a merge that is not of"):
        stage.refuse_obstacles(run, run.config())


def test_a_report_replaces_only_an_unedited_report(desk, run):
    page = run.path / "report.html"
    written = page.read_text()
    for text in ("rows", written + "<p>Mine</p>", written.replace("Curves", "Curvas")):
        page.write_text(text)
        with pytest.raises(InputError, match="is not a report"):
            seal.write(page, "new")
        assert page.read_text() == text

    unsealed = written[: written.rindex("\n<!--")]
    for text, kept in [(written, 0), (unsealed, 0), (unsealed.replace("Curves", "Mine"), 1)]:
        page.write_text(text)
        desk.succeed("report run")
        assert seal.is_ours(page)
        assert [one.read_text() for one in run.path.glob("report.earlier*")] == [text] * kept


def test_a_report_shows_no_secret_that_an_older_run_stored(desk, run):
    settings = run.settings()
    settings.root["slurm"] = {"time": "1h", "env": {"DB_PWD": "hunter2", "NCCL_DEBUG": "INFO"}}
    as_released(run).config_file.write_text(settings.text)
    desk.succeed("report run")
    page = (run.path / "report.html").read_text()
    assert ("hunter2" in page, "NCCL_DEBUG: INFO" in page) == (False, True)


@pytest.mark.parametrize(
    "kind",
    ["series", *(pytest.param(one, marks=pytest.mark.slow) for one in ("full", "federated"))],
)
def test_pruning_leaves_just_what_others_added_or_changed(desk, kind):
    config = desk.folder / f"{kind}.yaml"
    settings = yaml.safe_load(config.read_text())
    del settings["data"]["cache"], settings["data"]["eval"]
    settings |= {
        "output": "series",
        "retrain": {
            "gate": {"metric": "score", "higher_is_better": True, "min_rows": 8, "margin": 1}
        },
    }
    settings["evaluate"] = {"command": """echo '{"score": 1}'"""}
    settings["trackers"] = {"use": ["tensorboard"] * (kind == "full")}
    config.write_text(yaml.safe_dump(settings))
    desk.succeed(f"retrain {config.name}", "report series/run-0001")
    old = Series(desk.folder / "series").run("run-0001")
    shutil.copytree(old.path, spare := desk.folder / "spare")
    pruning.remove(old)
    assert not old.path.exists(), list(old.path.rglob("*"))

    spare.rename(old.path)
    theirs = [path / "notes.json" for path in old.path.rglob("*") if path.is_dir()]
    theirs += [old.result / "chat_template.jinja", old.path / "report.html", old.config_file]
    theirs += [*old.path.glob("merged/README.md"), *old.path.glob("data/source-0/*.jsonl")]
    theirs += old.path.glob("rounds/1/adapter/adapter_config.json")
    for path in theirs:
        path.write_text("mine")
    for _ in range(2):
        pruning.remove(old)
        assert sorted(path for path in old.path.rglob("*") if path.is_file()) == sorted(theirs)


@pytest.mark.slow
def test_outputs_from_before_manifests_are_done_and_can_be_replaced(tmp_path, llama):
    source = release.unpacked(tmp_path)
    old = Run(tmp_path, llama, steps=4, merge=True)
    for command in (("submit", old.config), ("report", old.path)):
        old.cli(*command, env={"PYTHONPATH": str(source)})
    run = RunFolder(old.path)
    assert not list(run.path.rglob(manifest.NAME))

    assert stage.is_done(run, run.config())
    (run.adapter / "vocab.txt").write_text("left out of its fingerprint")
    assert not stage.is_done(run, run.config())
    (run.adapter / "vocab.txt").unlink()

    (run.merged / "model.gguf").write_text("mine")
    before = damage.contents(run.merged)
    (run.merged / "tokenizer.json").unlink()
    old.submit()
    assert "model.gguf" in old.cli("submit", old.config, "merge.dtype=bfloat16", code=2)
    assert damage.contents(run.merged) == before
    (run.merged / "model.gguf").unlink()
    old.submit("merge.dtype=bfloat16")
    assert manifest.read(run.merged)
    old.cli("report", old.path)
    assert seal.is_ours(run.path / "report.html")

    pruning.remove(run)
    assert not list(run.path.glob("*/"))
