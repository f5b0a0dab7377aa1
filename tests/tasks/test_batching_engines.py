"""Ranks with unequal numbers of sequences stay in step, however the model takes them."""

import pytest

from launcher.distributed.control import Control
from launcher.models.batchable import Probe
from launcher.runs.folder import Setup
from launcher.stages import worker
from tests.matrix import slow_except
from tests.ranks import on_ranks
from tests.tasks import cases
from tests.training import runs


def _train(world, run, mode):
    if mode == "single":
        Probe._try_padding = lambda _: False
    return worker.train(run, world, Control())


def trained(folder, kind, base, mode, engine, ranks):
    run = cases.new_run(folder, kind, base, train={"steps": 2})
    runs.use(run, engine, checkpointing=ranks > 1)
    assert all(on_ranks(ranks, _train, run, mode))
    assert run.read("setup", Setup).batching.mode == mode
    return [
        value for name in ("loss", "grad_norm", "eval_loss") for value in runs.column(run, name)
    ]


@pytest.mark.parametrize(
    ("kind", "engine"),
    slow_except(
        [("dpo", "fsdp")],
        [("dpo", "fsdp"), ("dpo", "zero3"), ("reranker", "ddp"), ("embedding-decoder", "zero3")],
    ),
)
def test_a_hybrid_gives_the_same_padded_and_one_by_one(kind, engine, tmp_path):
    """In the second step one rank has a pair or a group, and the other nothing."""
    base = cases.base(tmp_path / "base", "lfm2")
    expected = trained(tmp_path / "one", kind, base, "single", "ddp", 1)
    for mode in ("padded", "single"):
        found = trained(tmp_path / mode, kind, base, mode, engine, 2)
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)
