"""A damaged file is mended or named, and a file of the user's is never deleted."""

import json
import shutil

import pytest

from launcher import manifest
from launcher.distributed.control import Control
from launcher.errors import RunError
from launcher.federated.store import Store
from launcher.runs.folder import RunFolder
from launcher.stages import worker
from launcher.training import checkpoint_files
from launcher.training.result import new_result
from tests import damage
from tests.federated import runs as federations
from tests.ranks import on_ranks
from tests.tasks import cases
from tests.training import runs

pytestmark = pytest.mark.ranks
slow = pytest.mark.slow

OVERFITS = [[{"prompt": "Say", "completion": text}] for text in ("a" * 8, "a" * 6 + "z" * 10)]
BEST = {"steps": 12, "learning_rate": 0.003, "schedule": "constant", "eval_steps": 1}
BEST |= {"keep_best": True, "keep_checkpoints": 1}
SHORT = {"steps": 3, "warmup_steps": 0, "checkpoint_steps": 1}
ROUNDS = {"rounds": 2, "fedit_layout": True}
CLIENTS = {"0": runs.ROWS[:5], "1": runs.ROWS[5:7]}


def unpublished(run, folder):
    copy = RunFolder(shutil.copytree(run.path, folder))
    shutil.rmtree(copy.result)
    return copy


def outcomes(world, all_runs):
    def outcome(run):
        try:
            return worker.train(run, world, Control())
        except RunError as error:
            return str(error)

    return [outcome(run) for run in all_runs]


def assert_same_result(run, whole):
    files = [sorted(one.result.glob("*.safetensors")) for one in (run, whole)]
    assert files[0] and [f.read_bytes() for f in files[0]] == [f.read_bytes() for f in files[1]]


@pytest.fixture(scope="module")
def best(llama, tmp_path_factory):
    run = runs.new_run(tmp_path_factory.mktemp("best"), llama, *OVERFITS, train=BEST)
    assert runs.train(run) and len(run.checkpoint_steps()) == 2
    return run


def test_the_best_step_is_still_known_without_its_metrics(best, tmp_path):
    run = unpublished(best, tmp_path / "run")
    damage.remove(run.metrics)
    assert runs.train(run)
    assert_same_result(run, best)
    assert runs.column(run, "eval_loss") == runs.column(best, "eval_loss")


def test_no_other_step_stands_in_for_a_damaged_best_one_and_the_advice_works(best, tmp_path):
    run = unpublished(best, tmp_path / "run")
    step, last = run.checkpoint_steps()
    damage.zero_inside(run.checkpoints / f"step-{step}" / "adapter_model.safetensors")
    for said in on_ranks(1, outcomes, [run, run])[0]:
        assert f"Step {step} has the lowest eval_loss" in said
    (run.checkpoints / f"step-{last}").rename(tmp_path / "later")
    assert runs.train(run)
    assert_same_result(run, best)


def test_checkpoints_of_the_first_release_take_their_losses_from_the_metrics(best, tmp_path):
    sound, damaged = (unpublished(best, tmp_path / name) for name in "ab")
    for path in tmp_path.glob("*/checkpoints/*/checkpoint.json"):
        stored = json.loads(path.read_text())
        del stored["eval_losses"]
        path.write_text(json.dumps(stored))
    damage.zero_inside(damaged.metrics)
    finished, said = on_ranks(1, outcomes, [sound, damaged])[0]
    assert finished is True and "metrics.jsonl is damaged" in said
    assert_same_result(sound, best)


def test_a_reference_that_was_zeroed_inside_is_taken_again(tmp_path):
    whole = cases.new_run(tmp_path, "dpo", train=SHORT)
    assert runs.train(whole)
    run = unpublished(whole, tmp_path / "copy")
    shutil.rmtree(run.checkpoints)
    damage.zero_inside(*run.state.glob("start-*"))
    assert runs.train(run)
    assert_same_result(run, whole)


@slow
@pytest.mark.parametrize("kind", ["dpo", "full", "federated"])
def test_each_file_damaged_in_turn_is_repaired(kind, llama, tmp_path):
    if kind == "federated":
        whole = federations.new_run(tmp_path, llama, CLIENTS, federated={"rounds": 2})
    elif kind == "dpo":
        whole = cases.new_run(tmp_path, "dpo", train=SHORT | {"keep_checkpoints": 2})
    else:
        train = SHORT | {"keep_checkpoints": 1}
        whole = runs.new_run(tmp_path, llama, train=train, adapter={"type": "none"})
    assert runs.train(whole)
    patterns = ("checkpoints/**/*", "rounds/**/*", "state/start-*", "metrics.jsonl")
    files = [path for one in patterns for path in whole.path.glob(one) if path.is_file()]
    damaged = []
    for path in files:
        for harm in damage.KINDS:
            damaged.append(run := unpublished(whole, tmp_path / f"{len(damaged)}"))
            if path.name.startswith("start-"):  # Or no step would use it.
                shutil.rmtree(run.checkpoints)
            harm(run.path / path.relative_to(whole.path))
    assert on_ranks(1, outcomes, damaged)[0] == [True] * len(damaged)
    for run in damaged:
        assert_same_result(run, whole)
        if kind == "federated":
            assert runs.column(run, "loss") == runs.column(whole, "loss")
    print(f"{len(damaged)} cases")


def plant(*paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"mine: {path.name}")
    return paths


def assert_intact(paths):
    assert [path.read_text() for path in paths] == [f"mine: {path.name}" for path in paths]


def test_pruning_and_replacing_checkpoints_keeps_what_is_the_users(llama, tmp_path):
    run = runs.new_run(tmp_path, llama, train=SHORT | {"steps": 6, "keep_checkpoints": 3})
    assert not runs.train(run, stop_after_lines=3)
    linked = (run.checkpoints / "step-2").rename(tmp_path / "elsewhere")
    (run.checkpoints / "step-2").symlink_to(linked)
    names = ["step-1/notes", "notes", ".notes.partial/a", "damaged-step-3/a", "step-2/notes"]
    killed = run.checkpoints / ".step-4.0123abcd.partial"
    planted = plant(killed / "notes", *(run.checkpoints / name for name in names))
    (killed / "optimizer.safetensors").touch()
    behind = damage.contents(linked)
    plant(run.checkpoints / "step-3" / "notes")
    damage.cut_short(run.checkpoints / "step-3" / "optimizer.safetensors")
    assert runs.train(run)
    assert_intact([*planted, run.checkpoints / "damaged-step-3.2" / "notes"])
    assert damage.contents(linked) == behind
    for emptied in (run.checkpoints / "step-1", killed):
        assert [path.name for path in emptied.iterdir()] == ["notes"]
    assert checkpoint_files.steps(run) == [2, 4, 5, 6]


def test_rounds_that_are_made_again_keep_what_is_the_users(llama, tmp_path):
    whole = federations.new_run(tmp_path, llama, CLIENTS, federated=ROUNDS)
    federations.train(whole)
    run = unpublished(whole, tmp_path / "copy")
    damage.remove(run.rounds.folder(1) / "round.json")
    scratch = Store(run)._scratch(2, whole.rounds.record(1).lineage).name
    names = ["rounds/1/notes", "rounds/1/clients/notes", "rounds/1/clients/0/notes", "fedit/notes"]
    names += ["checkpoints/round-notes/a", f"checkpoints/{scratch}/0/notes"]
    planted = plant(*(run.path / name for name in names))
    plant(run.rounds.adapter(1) / "notes", run.fedit / "0" / "notes")
    linked = (run.fedit / "1").rename(tmp_path / "elsewhere")
    (run.fedit / "1").symlink_to(linked)
    behind = damage.contents(linked)
    federations.train(run)
    assert_same_result(run, whole)
    moved = [run.rounds.path / "unused" / name / "notes" for name in ("1-adapter", "fedit-0")]
    assert_intact([*planted, *moved])
    assert damage.contents(linked) == behind
    assert len(list(run.rounds.path.glob("unused/*"))) == 3
    for folder in (run.fedit / "0", run.fedit / "1", run.rounds.adapter(2)):
        assert manifest.holds(folder, manifest.read(folder))


def test_a_tokenizer_that_is_purged_during_training_gives_no_result(best, tmp_path):
    cache = shutil.copytree(best.plan().data.cache, tmp_path / "cache")
    (cache / "tokenizer" / "chat_template.jinja").unlink()
    with pytest.raises(RunError, match="damaged during training"):
        new_result(tmp_path / "adapter", cache / "tokenizer", card=None).__enter__()
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]
