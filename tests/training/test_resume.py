"""Whatever interrupts a run, it ends as an undisturbed one."""

import json
import os
import resource
import shutil
import signal

import peft
import pytest
import torch
from transformers import AutoTokenizer

from launcher.distributed.control import Control
from launcher.errors import RunError
from launcher.stages import worker
from launcher.training import adapter
from tests import reference
from tests.ranks import Killed, on_ranks
from tests.training import runs

pytestmark = pytest.mark.ranks

# Three epochs of three steps, in shuffled order.
SETTINGS = {
    "data": {"shuffle": True},
    "train": {"steps": None, "epochs": 3, "eval_steps": 4, "checkpoint_steps": 2},
}


@pytest.fixture(scope="module")
def unbroken(llama, tmp_path_factory):
    run = runs.new_run(tmp_path_factory.mktemp("unbroken"), llama, **SETTINGS)
    assert runs.train(run)
    return run


@pytest.fixture
def run(llama, tmp_path):
    return runs.new_run(tmp_path, llama, **SETTINGS)


def test_a_run_moves_between_engines_and_sizes_on_a_signal_to_one_rank(run, unbroken):
    assert not runs.train(run, "zero3", 2, stop_after_lines=3)
    assert run.checkpoint_steps() == [2, 3]
    assert not runs.train(run, "fsdp", 3, stop_after_lines=6)
    assert run.checkpoint_steps()[-1] == 5  # In the middle of the second epoch.
    assert not run.adapter.exists()
    assert runs.train(run, "ddp", 1)
    runs.assert_same_run(run, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("engine", runs.ENGINES)
def test_every_engine_resumes_and_is_resumed(engine, run, unbroken):
    assert not runs.train(run, "ddp", 1, stop_after_lines=3)
    assert not runs.train(run, engine, 3, stop_after_lines=6)
    assert runs.train(run, "ddp", 1)
    runs.assert_same_run(run, unbroken)


def test_an_interrupted_evaluation_is_done_again(run, unbroken):
    assert not runs.train(run, stop_after_lines=0)
    assert runs.metrics(run) == [] and run.checkpoint_steps() == []
    assert not runs.train(run, stop_after_lines=5)
    assert [line["step"] for line in runs.metrics(run)] == [0, 1, 2, 3, 4]
    assert not runs.train(run, stop_after_lines=12)  # The last evaluation.
    assert runs.train(run)
    runs.assert_same_run(run, unbroken)


def killed_while_saving(world, run, step):
    save = adapter.save_tensors

    def save_then_die(tensors, path):
        save(tensors, path)
        if f"step-{step}" in path.parent.name:
            os.kill(os.getpid(), signal.SIGKILL)

    adapter.save_tensors = save_then_die
    worker.train(run, world, Control())


def test_a_kill_while_saving_and_damaged_checkpoints_cost_only_their_steps(run, unbroken, capsys):
    with pytest.raises(Killed):
        on_ranks(1, killed_while_saving, run, 8)
    assert run.checkpoint_steps() == [2, 4, 6]
    os.truncate(run.checkpoints / "step-6" / "adapter_model.safetensors", 1000)
    moments = run.checkpoints / "step-4" / "optimizer.safetensors"
    content = bytearray(moments.read_bytes())
    content[-2] ^= 1
    moments.write_bytes(content)
    with run.metrics.open("a") as file:
        file.write('{"step": 9, "lo')
    capsys.readouterr()

    assert runs.train(run, "ddp", 2)
    said = capsys.readouterr().out
    for step, name in [(6, "adapter_model.safetensors"), (4, "optimizer.safetensors")]:
        folder = run.checkpoints / f"step-{step}"
        assert f"warning: {folder} is not used, because it is damaged: {name}" in said
    assert "resuming after step 2" in said
    assert not list(run.checkpoints.glob(".*"))
    runs.assert_same_run(run, unbroken)


def without_room(world, run):
    """The weights fit, and the moments, which are twice as large, do not."""
    size = (run.checkpoints / "step-2" / "adapter_model.safetensors").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size + 100, size + 100))
    with pytest.raises(RunError, match="no room left"):
        worker.train(run, world, Control())


def test_a_full_disk_costs_no_earlier_checkpoint(llama, tmp_path, unbroken):
    settings = SETTINGS | {"train": SETTINGS["train"] | {"keep_checkpoints": 1}}
    run = runs.new_run(tmp_path, llama, **settings)
    assert not runs.train(run, stop_after_lines=2)
    on_ranks(2, without_room, run)
    assert [path.name for path in run.checkpoints.iterdir()] == ["step-2"]
    assert runs.train(run)
    runs.assert_same_run(run, unbroken)


def test_a_finished_run_is_left_alone_and_a_lost_result_is_made_again(unbroken, tmp_path):
    copy = type(unbroken)(shutil.copytree(unbroken.path, tmp_path / "run"))
    written = copy.metrics.stat().st_mtime_ns
    assert runs.train(copy)
    assert copy.metrics.stat().st_mtime_ns == written
    shutil.rmtree(copy.adapter)
    assert runs.train(copy)
    assert runs.metrics(copy) == runs.metrics(unbroken)
    runs.assert_same_run(copy, unbroken, tolerance=0)


def test_a_checkpoint_of_a_newer_launcher_is_not_taken_for_damaged(unbroken, tmp_path):
    copy = type(unbroken)(shutil.copytree(unbroken.path, tmp_path / "run"))
    shutil.rmtree(copy.adapter)
    (copy.checkpoints / "step-9" / "checkpoint.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(RunError, match="newer launcher"):
        runs.train(copy)
    assert copy.checkpoint_steps() == unbroken.checkpoint_steps()


def test_a_checkpoint_is_a_small_peft_folder(unbroken, llama):
    folder = unbroken.checkpoints / "step-8"
    float32 = 4 * sum(tensor.numel() for tensor in runs.adapter(folder).values())
    headers = (folder / "adapter_model.safetensors").stat().st_size - float32
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 3.1 * (float32 + headers)
    model = peft.PeftModel.from_pretrained(reference.base(llama), folder)
    loss = reference.loss(model, AutoTokenizer.from_pretrained(llama), runs.HELD_OUT)
    assert loss == pytest.approx(runs.column(unbroken, "eval_loss")[2], abs=1e-5)


def test_dropout_resumes_exactly_on_the_same_topology(llama, tmp_path, unbroken):
    whole, broken = (
        runs.new_run(tmp_path / name, llama, adapter={"lora_dropout": 0.3}, **SETTINGS)
        for name in ("whole", "broken")
    )
    assert runs.train(whole)
    assert not runs.train(broken, stop_after_lines=3)
    assert runs.train(broken)
    runs.assert_same_run(broken, whole, tolerance=0)
    assert runs.column(whole, "loss") != pytest.approx(runs.column(unbroken, "loss"), abs=1e-3)


class Slow(Control):
    """Makes an hour pass on this rank's clock with each micro-batch."""

    def heartbeat(self):
        from launcher.training import loop

        now = loop.time.monotonic()
        loop.time.monotonic = lambda: now + 3600


def with_slow_clock(world, run, rank):
    return worker.train(run, world, Slow() if world.rank == rank else Control())


@pytest.mark.parametrize(("rank", "saved"), [(0, [1, 2, 3]), (1, [3])])
def test_only_rank_0s_clock_asks_for_checkpoints(rank, saved, llama, tmp_path):
    run = runs.new_run(tmp_path, llama, train={"steps": 3})
    assert on_ranks(2, with_slow_clock, run, rank) == [True, True]
    assert run.checkpoint_steps() == saved


def test_the_best_checkpoint_is_kept_and_can_be_the_result(llama, tmp_path):
    train = {"steps": 12, "learning_rate": 0.003, "schedule": "constant", "eval_steps": 1}
    train |= {"keep_best": True, "keep_checkpoints": 1}
    rows = ([{"prompt": "Say", "completion": text}] for text in ("a" * 8, "a" * 6 + "z" * 10))
    run = runs.new_run(tmp_path, llama, *rows, train=train)
    assert not runs.train(run, stop_after_lines=21)
    assert runs.train(run)
    losses = runs.column(run, "eval_loss")
    best = losses.index(min(losses))
    assert 0 < best < 10, "one row is soon overfitted"
    assert run.checkpoint_steps() == [best, 12]
    kept = runs.adapter(run.checkpoints / f"step-{best}")
    torch.testing.assert_close(runs.adapter(run.adapter), kept, atol=0, rtol=0)
