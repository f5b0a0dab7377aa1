"""The last release trained a multimodal model's language model alone, or idle tower adapters."""

import json
import shutil

import peft
import pytest
import torch
import transformers
import yaml

from tests import release
from tests.driver import Run
from tests.families import catalog
from tests.families.adapted import adapted, logits
from tests.federated.runs import write_clients
from tests.matrix import slow_except
from tests.safety.commands import launch
from tests.series.nightly import Nightly, rows

pytestmark = pytest.mark.ranks

_FEDERATED = {"rounds": 3}
KINDS = {
    "adapter": {},
    "patterns": {"adapter": {"target_modules": r"model\.layers\.1\..*_proj"}},
    "full": {"adapter": {"type": "none"}},
    "federated": {"federated": _FEDERATED},
    "ffa": {"federated": _FEDERATED | {"aggregation": "ffa"}},
}
CASES = [("Qwen3.5", kind) for kind in ("adapter", "patterns", "full", "federated")]
CASES += [("Gemma 3", "adapter"), ("Gemma 3", "ffa"), ("Llama 4", "full"), ("Llama 4", "adapter")]
CASES += [("Llama 3.2 Vision", "adapter")]


@pytest.fixture
def source(tmp_path):
    source = release.unpacked(tmp_path)
    yield source
    assert release.has_trained(source)


def as_the_release_meant(base, run):
    if (run.path / "model").exists():
        return logits(catalog.released(run.path / "model"))
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    return logits(peft.PeftModel.from_pretrained(model, run.path / "adapter"))


def give(run, command, code=0, **options):
    done = launch(run.config.parent, command, **options)
    assert done.code == code, f"{done}\n{run.logs()[-3000:]}"
    return done


@pytest.mark.parametrize(("name", "kind"), slow_except([("Llama 4", "adapter")], CASES))
def test_a_stopped_run_ends_as_an_unbroken_one_on_the_released_class(name, kind, source, tmp_path):
    base = catalog.build(name, tmp_path / "base")
    stop = 9 if "federated" in KINDS[kind] else 2  # In the second round, after its first client.
    unbroken, run = (Run(tmp_path / n, base, steps=12, **KINDS[kind]) for n in ("whole", "cut"))
    for one in (unbroken, run):
        settings = yaml.safe_load(one.config.read_text())
        if kind == "full":
            del settings["adapter"]["r"]
        if "federated" in settings:
            settings["data"]["train"] = str(write_clients(tmp_path / "clients", held_out=None))
            settings["train"] = {"batch_size": 4, "learning_rate": 2e-3}
        one.config.write_text(yaml.safe_dump(settings))
    give(unbroken, "submit run.yaml", source=source)
    give(run, "submit run.yaml", 1, source=source, stop_when=lambda: run.step() >= stop)
    give(run, "submit run.yaml")
    assert 0 < run.attempts()[1]["from_step"] < unbroken.step()

    expected = as_the_release_meant(base, unbroken)
    assert not torch.allclose(expected, logits(catalog.released(base)), atol=1e-3)
    if kind == "full":
        ours = catalog.released(run.path / "model")
    else:
        ours = adapted(base, run.path / "adapter")
        assert not any("vision" in key for key in run.adapter())
        ours = ours.merge_and_unload()
    assert type(ours) is type(catalog.released(base))
    torch.testing.assert_close(logits(ours), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name",), slow_except([], [("Qwen3.5",), ("Gemma 3",)]))
def test_a_finished_run_is_evaluated_merged_and_published_anew(name, source, tmp_path):
    base = catalog.build(name, tmp_path / "base")
    run = Run(tmp_path / "run", base, steps=4)
    give(run, "submit run.yaml", source=source)
    expected, loss = as_the_release_meant(base, run), run.lines()[-1]["eval_loss"]

    scores = json.loads(give(run, "evaluate run evaluate.generate=1 --json").out)
    assert scores["metrics"]["candidate"]["loss"] == pytest.approx(loss, abs=1e-5)
    give(run, "merge run")
    merged = catalog.released(run.path / "merged")
    assert type(merged) is type(catalog.released(base))
    torch.testing.assert_close(logits(merged), expected, atol=1e-4, rtol=0)

    shutil.rmtree(run.path / "adapter")
    give(run, "submit run.yaml")
    found = logits(adapted(base, run.path / "adapter"))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_series_goes_on_from_its_current_model(source, tmp_path):
    base = catalog.build("Llama 4", tmp_path / "base")
    series = Nightly(
        tmp_path / "team",
        base,
        adapter={"target_modules": r"model\.layers\..*_proj"},
        train={"steps": 12},
        retrain={"warm_start": True},
    )
    series.write("nature", rows("nature", range(100, 200)))
    series.give("retrain run.yaml", source=source)
    for number, topic in ((2, "food"), (3, "stone")):
        series.write(topic, rows(topic, range(100, 200)))
        series.retrain()
        assert series.current() == f"run-000{number}"
    adapted(base, series.output / "current" / "adapter")
