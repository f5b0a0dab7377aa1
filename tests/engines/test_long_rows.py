"""With tiled MLPs and offloaded inputs, every engine gives the result of transformers and PEFT."""

import pytest

from launcher.distributed.control import Control
from launcher.sizing import chunks
from launcher.stages import worker
from tests import tiny
from tests.matrix import slow_except
from tests.ranks import on_ranks
from tests.training import runs

pytestmark = pytest.mark.ranks

ENGINES = ("ddp", "fsdp", "zero3")


def train_in_tiles(world, run, checkpointed):
    """The ranks' micro-batches differ in length, and so in their number of tiles."""
    chunks.TILE, chunks.HOST_PAGE = 48, 4096
    control = Control(
        activation_checkpointing=checkpointed, tiled_mlp=True, offloaded_layers=2 * checkpointed
    )
    return worker.train(run, world, control)


@pytest.mark.parametrize(
    ("architecture", "engine", "checkpointed"),
    slow_except(
        [("llama", "ddp", True), ("llama", "fsdp", True), ("qwen3_moe", "zero3", True)],
        [(a, e, c) for a in ("llama", "qwen3_moe") for e in ENGINES for c in (True, False)],
    ),
)
def test_tiles_and_offloading_change_nothing(architecture, engine, checkpointed, tmp_path, capsys):
    base = tiny.model(tmp_path / "base", architecture)
    run = runs.new_run(tmp_path, base, adapter={"target_modules": "all-linear"}, train={"steps": 4})
    runs.use(run, engine)
    assert all(on_ranks(2, train_in_tiles, run, checkpointed))
    assert "tile" not in "".join(capsys.readouterr()).replace(str(tmp_path), "")
    runs.assert_matches_reference(run, runs.by_reference(run))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("adapter", [{"lora_dropout": 0.2}, {"type": "none"}], ids=str)
def test_nor_with_dropout_or_all_weights_trained(adapter, engine, llama, tmp_path):
    tiled, whole = (
        runs.new_run(tmp_path / name, llama, adapter=adapter, train={"steps": 3})
        for name in ("tiled", "whole")
    )
    runs.use(tiled, engine)
    assert all(on_ranks(2, train_in_tiles, tiled, True))
    assert runs.train(whole)
    for key in ("loss", "grad_norm", "eval_loss"):
        assert runs.column(tiled, key) == pytest.approx(runs.column(whole, key), abs=1e-4)
