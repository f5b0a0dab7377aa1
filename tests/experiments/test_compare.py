import json
import math
import shutil
from pathlib import Path

import pytest

import launcher
from launcher.evaluation import results
from launcher.runs.plan import Topology
from launcher.runs.records import Attempt, Fault, StageRecord, Submission
from tests import tiny
from tests.experiments.conftest import DATA, completed
from tests.runs.recorded import recorded
from tests.training import runs


def ranks(folder, **options):
    return [(Path(r.path).name, r.group, r.rank) for r in launcher.compare(folder, **options).runs]


def test_runs_are_ranked_by_the_loss_of_what_they_delivered(tmp_path, said):
    completed(tmp_path / "last", 1.0, 1.5, train={"learning_rate": 1e-3})
    completed(tmp_path / "deep/kept", 1.2, 2.0, train={"keep_best": True, "learning_rate": 1e-4})
    kept, last = json.loads(said("compare", tmp_path, "--json").out)["runs"]
    assert kept["path"] == str(tmp_path / "deep/kept")
    assert (kept["eval_loss"], kept["result_step"], last["eval_loss"]) == (1.2, 1, 1.5)
    assert kept["settings"] == {"train.learning_rate": 1e-4, "train.keep_best": True}
    header, first, *_ = said("compare", tmp_path).out.splitlines()
    assert {"learning_rate", "keep_best", "eval_loss", "GPU-h"} < set(header.split())
    assert first.split()[:2] == ["1", "deep/kept"] and "1.2000     2 (kept 1)" in first


def test_data_is_named_as_briefly_as_it_was_given(tmp_path, said):
    sources = {"one": "/data/v1/a.jsonl", "two": ["/data/v1/a.jsonl", "/data/v2/b.jsonl"]}
    for name, train in sources.items():
        completed(tmp_path / name, 1.0, data=DATA | {"train": train})
    assert [run.settings["data.train"] for run in launcher.compare(tmp_path).runs] == [
        *sources.values()
    ]
    _, one, two, *_ = said("compare", tmp_path).out.splitlines()
    assert "  v1/a.jsonl  " in one and '  ["v1/a.jsonl", "v2/b.jsonl"]  ' in two


def test_only_a_finished_run_with_a_finite_figure_has_a_rank(tmp_path, said):
    completed(tmp_path / "good", 5.0)
    completed(tmp_path / "nan", math.nan)
    recorded(tmp_path / "stopped", data=DATA)
    fault = Fault(kind="error", message="The loss of step 4 is not finite, on the rows 1.")
    recorded(tmp_path / "wild", data=DATA).write("train", StageRecord(state="failed", fault=fault))
    (completed(tmp_path / "broken", 0.1).adapter / "adapter_config.json").write_text("")
    completed(tmp_path / "newer", 0.1).record_file("submission").write_text('{"format": 2}')
    found = json.loads(said("compare", tmp_path, "--json").out, parse_constant=pytest.fail)
    assert [(Path(run["path"]).name, run["outcome"], run["rank"]) for run in found["runs"]] == [
        ("good", "finished", 1),
        ("nan", "finished", None),
        ("stopped", "stopped", None),
        ("wild", "diverged", None),
        ("broken", "damaged", None),
        ("newer", "damaged", None),
    ]
    assert "6 runs" in said("compare", tmp_path).out


def test_losses_on_other_tokens_are_not_ranked_together(tmp_path, said):
    completed(tmp_path / "a", 2.0)
    completed(tmp_path / "b", 1.0, adapter={"r": 2})
    completed(tmp_path / "short", 0.1, data=DATA | {"max_length": 16})
    assert ranks(tmp_path) == [("b", 1, 1), ("a", 1, 2), ("short", 2, 1)]
    assert "length limit" in said("compare", tmp_path).err


def test_a_losss_options_are_compared_by_a_metric_and_not_by_the_loss(tmp_path):
    for name, beta, accuracy in (("low", 0.1, 0.6), ("high", 0.5, 0.8)):
        task = {"type": "dpo", "beta": beta}
        completed(tmp_path / name, 1.0, figures={"eval_accuracy": accuracy}, task=task)
    assert {group for _, group, _ in ranks(tmp_path)} == {1, 2}
    assert ranks(tmp_path, metric="accuracy") == [("high", 1, 1), ("low", 1, 2)]
    assert ranks(tmp_path, metric="accuracy:min") == [("low", 1, 1), ("high", 1, 2)]


def test_the_evaluate_stages_metrics_rank_runs_that_were_scored_alike(tmp_path):
    for name, share, generate in (("a", 0.2, 50), ("b", 0.4, 50), ("few", 0.9, 10)):
        run = completed(tmp_path / name, share, evaluate={"generate": generate})
        scores = {"base": {"exact_match": 0}, "candidate": {"loss": 7, "exact_match": share}}
        counts = dict.fromkeys(["rows", "answered", "gpu_seconds"], 0)
        evaluation = results.Evaluation(metrics=scores, models={}, samples=[], **counts)
        run.write(results.OF_STAGE, evaluation)
        run.write("evaluate", StageRecord(state="completed"))
        run.write("submission", Submission(stages=["train", "evaluate"]))
    assert ranks(tmp_path, metric="exact_match") == [("b", 1, 1), ("a", 1, 2), ("few", 2, 1)]
    assert ranks(tmp_path) == [("a", 1, 1), ("b", 1, 2), ("few", 1, 3)]


def test_seeds_give_a_mean_and_a_spread_to_which_a_copy_adds_nothing(tmp_path, said):
    for rank, losses in ((4, (1.0, 5.0)), (8, (2.0, 2.5))):
        for seed, loss in enumerate(losses):
            completed(tmp_path / f"{rank}-{seed}", loss, adapter={"r": rank}, train={"seed": seed})
    shutil.copytree(tmp_path / "4-0", tmp_path / "copy")
    best, other = launcher.compare(tmp_path).seeds
    assert (best.settings, best.mean) == ({"adapter.r": 8}, {"eval_loss": 2.25})
    assert (other.mean["eval_loss"], other.std["eval_loss"]) == (3, pytest.approx(8**0.5))
    assert "2.2500 ± 0.3536" in said("compare", tmp_path).out


def test_gpu_hours_count_every_attempt_and_rank(tmp_path, said):
    layout = Topology(nodes=2, ranks_per_node=4, gpus=True)
    attempts = [
        Attempt(number=n, job=None, layout=layout, nodes=[], from_step=0, started=1, ended=901)
        for n in (1, 2)
    ]
    for name in "ab":
        completed(tmp_path / name, 1.0).write(
            "train", StageRecord(state="completed", attempts=attempts)
        )
    assert [run.gpu_hours for run in launcher.compare(tmp_path).runs] == [4, 4]
    for command in ("status", "compare"):
        assert "2 runs, 8.00 GPU-hours." in said(command, tmp_path).out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("runs --metric los", 'Did you mean "eval_loss"'),
        ("runs --metric mine", "eval_mine:max"),
        ("runs lost", "lost does not exist"),
        ("runs/a/metrics.jsonl", "is not a folder"),
        ("runs/a/adapter", "there is none below it"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, said, arguments, cause):
    completed(tmp_path / "runs/a", 1.0, figures={"eval_mine": 1})
    monkeypatch.chdir(tmp_path)
    assert cause in said("compare", *arguments.split(), code=2).err


def test_the_same_answers_to_other_prompts_are_not_ranked_together(tmp_path, llama):
    for name, question in {"a": "Is it red?", "copy": "Is it red?", "other": "Is it far?"}.items():
        (folder := tmp_path / name).mkdir()
        rows = [{"prompt": f"{question} {n}", "completion": "Yes."} for n in range(4)]
        held_out = str(tiny.write_jsonl(folder / "held.jsonl", rows))
        prepared = runs.new_run(folder, llama, data={"eval": held_out, "eval_size": None})
        completed(tmp_path / "runs" / name, 1.0).store(prepared.config(), prepared.plan())
    groups = {name: group for name, group, _ in ranks(tmp_path / "runs")}
    assert groups["a"] == groups["copy"] != groups["other"]
