"""What a released version stored goes on under this one. It needs the project's git history."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import yaml

from launcher.data.cache import Prepared
from launcher.runs.folder import RunFolder
from tests import release, tiny
from tests.driver import Run
from tests.safety.commands import launch
from tests.series.nightly import Nightly, rows
from tests.tasks import cases

pytestmark = pytest.mark.ranks

LONG = {"prompt": "Prove it.", "completion": "step " * 300 + "QED"}


@pytest.fixture
def source(tmp_path):
    source = release.unpacked(tmp_path)
    yield source
    assert release.has_trained(source)


def test_a_run_that_a_release_began_ends_as_an_unbroken_one(source, tmp_path, llama, undisturbed):
    run = Run(tmp_path, llama, engine={"activation_checkpointing": True}, merge=True)
    begun = launch(tmp_path, "submit run.yaml", source=source, stop_when=lambda: run.step() >= 3)
    assert begun.code == 1, str(begun)

    assert run.status()["state"] == "stopped"
    assert run.submit()["state"] == "completed"
    assert 0 < run.attempts()[1]["from_step"] < run.steps
    run.assert_ends_like(undisturbed)


ON_DEFAULTS = {
    "sft": [*({"prompt": f"Say {n // 3}", "completion": f"{n}"} for n in range(45)), LONG],
    "dpo": cases.preferences(40),
    "embedding": [{"anchor": f"query {n // 4}", "positive": f"text {n}"} for n in range(60)],
}


@pytest.mark.slow
@pytest.mark.parametrize("task", ON_DEFAULTS)
def test_a_stopped_run_keeps_the_defaults_that_it_began_with(task, source, tmp_path, llama):
    old = {"PYTHONPATH": str(source)}
    unbroken, run = (Run(tmp_path / name, llama, steps=150) for name in ("unbroken", "stopped"))
    for one in (unbroken, run):
        tiny.write_jsonl(one.config.with_name("train.jsonl"), ON_DEFAULTS[task])
        settings = yaml.safe_load(one.config.read_text()) | {"task": {"type": task}}
        settings["data"] = {"train": "train.jsonl", "eval_size": 0.2, "cache": "cache"}
        del settings["train"]["learning_rate"]
        one.config.write_text(yaml.safe_dump(settings))
    unbroken.submit(env=old)
    command = run.launch("submit", run.config, env=old)
    run.wait_for_training(1)
    command.send_signal(signal.SIGINT)
    run.finish(command, code=1)

    assert "its defaults stay: data.max_length: 1024" in run.cli("check", run.config)
    assert run.submit()["state"] == "completed"
    assert 0 < run.attempts()[1]["from_step"] < run.steps
    run.assert_ends_like(unbroken)
    assert run.lines()[-1] == pytest.approx(unbroken.lines()[-1], abs=1e-5)
    assert "already done" in run.cli("submit", run.config)
    anew = json.loads(run.cli("check", run.config, "--restart", "--json"))
    assert anew["learning_rate"] == {"sft": 2e-4, "dpo": 1e-5, "embedding": 1e-4}[task]
    assert anew["truncated"] == 0


def assert_next_run_keeps_the_defaults(series, number, topic):
    def split(run):
        data = Prepared(RunFolder(series.output / run).plan().data.cache)
        return set(data.eval.rows["hash"].tolist()), set(data.train.rows["hash"].tolist())

    series.write(topic, rows(topic, range(100, 160)))
    assert series.retrain()["text"] == f"Started run-000{number}: the data has changed."
    data = RunFolder(series.output / f"run-000{number}").config().data
    assert (data.max_length, data.split_by, data.train_on_eval) == (1024, "row", True)
    pairs = zip(split("run-0001"), split(f"run-000{number}"), strict=True)
    assert all(before < after for before, after in pairs)


@pytest.fixture
def series(tmp_path, llama):
    series = Nightly(tmp_path / "team", llama, data={"eval_size": 25})
    series.write("nature", [*rows("nature", range(100, 200)), LONG])
    return series


def test_a_series_that_a_release_began_promotes_its_next_run(source, series):
    series.give("retrain run.yaml", source=source)
    assert (series.events(), series.current()) == (["promoted"], "run-0001")
    assert series.retrain()["action"] == "unchanged"
    assert_next_run_keeps_the_defaults(series, 2, "food")
    assert (series.events(), series.current()) == (["promoted"], "run-0002")


@pytest.mark.slow
def test_a_series_keeps_the_defaults_that_it_began_with(source, series, tmp_path, llama):
    old = os.environ | {"PYTHONPATH": str(source)}
    retrain = [sys.executable, "-m", "launcher", "retrain", "run.yaml"]
    subprocess.run(retrain, cwd=series.folder, env=old, check=True)
    assert series.events() == ["promoted"]
    bare = Nightly(shutil.copytree(series.folder, tmp_path / "bare", symlinks=True), llama)

    assert series.retrain()["action"] == "unchanged"
    for number, topic in ((2, "food"), (3, "stone")):
        assert_next_run_keeps_the_defaults(series, number, topic)
    assert series.events() == ["promoted", "promoted"]
    assert "data.max_length: was 1024" in series.retrain("data.max_length=null")["text"]

    (bare.output / "series.json").write_text("")
    bare.news()
    assert bare.retrain()["run"].endswith("run-0002")
    assert bare.status()["history"][0]["outcome"] == "promoted"
    assert bare.events()[0] == "repaired"
