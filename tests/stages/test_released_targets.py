"""On a mixture the last release's default adapted experts and routers, and its runs go on so."""

import json

import pytest
from safetensors.torch import load_file

from tests import release
from tests.driver import Run
from tests.families import catalog
from tests.safety.commands import launch
from tests.series.nightly import Nightly, rows

pytestmark = pytest.mark.ranks


@pytest.fixture
def source(tmp_path):
    source = release.unpacked(tmp_path)
    yield source
    assert release.has_trained(source)


def shapes(run):
    tensors = load_file(run / "adapter" / "adapter_model.safetensors")
    return {key: one.shape for key, one in tensors.items()}


@pytest.mark.parametrize("family", ["Qwen3-MoE", pytest.param("GLM-5", marks=pytest.mark.slow)])
def test_a_stopped_run_keeps_its_targets(source, tmp_path, family):
    model = catalog.build(family, tmp_path / "base")
    unbroken, run = (Run(tmp_path / name, model, steps=24) for name in ("unbroken", "stopped"))
    assert launch(unbroken.config.parent, "submit run.yaml", source=source).code == 0
    options = {"source": source, "stop_when": lambda: run.step() >= 2}
    assert launch(run.config.parent, "submit run.yaml", **options).code == 1

    assert 'adapter.target_modules: "all-linear"' in " ".join(run.cli("check", run.config).split())
    assert run.submit()["state"] == "completed"
    assert 0 < run.attempts()[1]["from_step"] < run.steps
    ours, theirs = (
        load_file(r.path / "adapter/adapter_model.safetensors") for r in (run, unbroken)
    )
    assert ours.keys() == {key for key in theirs if "indexer" not in key}
    assert any(".experts." in key for key in ours)
    assert max((ours[key] - theirs[key]).abs().max() for key in ours) < 1e-5
    anew = json.loads(run.cli("check", run.config, "--restart", "--json"))
    assert not anew["targets"]["experts"]


@pytest.mark.slow
@pytest.mark.parametrize("warm", [False, True])
def test_a_series_keeps_its_targets_until_it_is_told_otherwise(source, tmp_path, warm):
    model = catalog.build("Qwen3-MoE", tmp_path / "base")
    series = Nightly(tmp_path / "team", model, data={"eval_size": 25}, retrain={"warm_start": warm})
    series.write("nature", rows("nature", range(100, 200)))
    series.give("retrain run.yaml", source=source)
    series.write("food", rows("food", range(100, 160)))
    series.retrain(code=None)
    first, second = (shapes(series.output / f"run-000{n}") for n in (1, 2))
    assert first == second and any(".experts." in key for key in first)
    series.retrain("adapter.experts=false", code=None)
    assert shapes(series.output / "run-0003").keys() == {k for k in first if ".experts." not in k}
