import pytest
import torch

from launcher.distributed.control import Control
from launcher.stages import worker
from launcher.training.peak_memory import peak_memory
from tests.ranks import on_ranks
from tests.training import runs

BALLAST = 2**29


def _train_with_ballast_on_the_last_rank(world, run):
    if world.rank == world.size - 1:
        torch.ones(BALLAST, dtype=torch.uint8)
    worker.train(run, world, Control())
    return peak_memory(world.device)


@pytest.mark.ranks
def test_the_metrics_have_the_peak_of_the_fullest_rank(tmp_path, llama):
    run = runs.new_run(tmp_path, llama, train={"steps": 2})
    runs.use(run, "ddp", None)
    first, last = on_ranks(2, _train_with_ballast_on_the_last_rank, run)
    recorded = runs.column(run, "peak_memory")[-1]
    assert first + BALLAST / 2 < recorded == pytest.approx(last, rel=0.01)
