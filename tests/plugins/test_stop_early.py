"""The example with a transform and a callback."""

import shutil

import pytest

from launcher.config.loading import load
from launcher.data.cache import Prepared
from launcher.data.prepare import prepare
from launcher.runs import delivery
from launcher.runs.folder import RunFolder
from launcher.stages import claim
from tests.driver import ROOT
from tests.training import runs

EXAMPLE = ROOT / "examples" / "plugins" / "stop_early"


def stored(folder, llama):
    shutil.copytree(EXAMPLE, folder)
    own = [f"output={folder / 'run'}", f"data.cache={folder / 'cache'}", f"model.name={llama}"]
    # At this rate the loss levels off within a few steps.
    loaded = load(folder / "run.yaml", [*own, "train.learning_rate=1e-4"])
    plan, run = claim.checked(loaded, False).plan, RunFolder(loaded.config.output)
    prepare(loaded.config, plan.model, plan.data)
    run.store(loaded.config, plan)
    return run


@pytest.mark.ranks
def test_it_stops_at_the_same_step_under_zero3_when_it_is_preempted(tmp_path, llama):
    assert len((EXAMPLE / "mine.py").read_text().splitlines()) <= 60
    unbroken, run = (stored(tmp_path / name, llama) for name in ("unbroken", "preempted"))
    data = Prepared(run.plan().data.cache)
    assert (len(data.train), len(data.eval)) == (8, 3)

    assert runs.train(unbroken, "zero3", 2)
    assert delivery.read(unbroken).ended_by == "the callback stop_on_plateau"
    assert 4 <= len(runs.column(unbroken, "loss")) < 200

    # In the last step but one, when the callback has waited for one evaluation already.
    assert not runs.train(run, "zero3", 2, stop_after_lines=len(runs.metrics(unbroken)) - 3)
    (tmp_path / "preempted" / "mine.py").write_text("raise RuntimeError('edited meanwhile')")
    assert runs.train(run, "zero3", 2)
    runs.assert_same_run(run, unbroken, tolerance=0)
