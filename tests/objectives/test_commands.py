"""The new objectives from `init` to `predict`, as a user gives the commands."""

import json
import re
import runpy

import pytest
import transformers
import yaml

from tests import tiny
from tests.driver import Run
from tests.matrix import slow_except
from tests.objectives import cases
from tests.tasks import cases as task_cases

pytestmark = pytest.mark.ranks


def new_run(folder, base, rows, held_out, steps=4, **sections):
    run = Run(folder, base, steps=steps, **sections)
    tiny.write_jsonl(folder / "train.jsonl", rows)
    tiny.write_jsonl(folder / "eval.jsonl", held_out)
    return run


def predicted(run):
    output = run.config.with_name("predicted.jsonl")
    run.cli("predict", run.path, run.config.with_name("eval.jsonl"), "--output", output)
    return [json.loads(line)["prediction"] for line in output.open()]


def page(run):
    run.cli("report", run.path)
    return (run.path / "report.html").read_text()


def run_card(folder, monkeypatch):
    [code] = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    (script := folder.parent / "card.py").write_text(code)
    monkeypatch.chdir(folder)
    return runpy.run_path(str(script))


@pytest.mark.parametrize(
    ("problem", "architecture", "adapter"),
    slow_except(
        [("single_label", "llama", "lora")],
        [
            *(("single_label", "llama", one) for one in ("lora", "none")),
            *(("multi_label", "bert", one) for one in ("lora", "none")),
            ("regression", "roberta", "lora"),
        ],
    ),
)
def test_a_classifier_is_served_as_it_was_scored(
    problem, architecture, adapter, tmp_path, monkeypatch
):
    """The decoder has no padding token of its own."""
    base = tmp_path / "base"
    is_decoder = architecture == "llama"
    tiny.model(base, pad_token_id=None) if is_decoder else tiny.encoder(base, architecture)
    rows, held_out = cases.labelled(12, problem), cases.labelled(6, problem, seed=1)
    sections = {"task": {"type": "classification"}, "merge": adapter == "lora", "evaluate": True}
    run = new_run(tmp_path, base, rows, held_out, **sections)
    run.submit(*["adapter=null", "adapter.type=none"] * (adapter == "none"))
    folder, scores = run.path / ("merged" if adapter == "lora" else "model"), run.status()
    evaluation = json.loads((run.path / "state/evaluation.json").read_text())["metrics"]
    assert evaluation["candidate"]["loss"] == pytest.approx(scores["eval_loss"], abs=1e-5)
    assert evaluation["base"]["loss"] == pytest.approx(run.lines()[0]["eval_loss"], abs=1e-5)
    classify = transformers.pipeline("text-classification", str(folder))
    pairs = [{key: row[key] for key in ("text", "text_pair")} for row in held_out]
    for served, ours in zip(classify(pairs, top_k=None, batch_size=4), predicted(run), strict=True):
        if problem == "regression":
            assert ours == pytest.approx(served[0]["score"], abs=1e-5)
        elif problem == "single_label":
            best = {"label": served[0]["label"], "probability": served[0]["score"]}
            assert ours == pytest.approx(best, abs=1e-5)
        else:
            assert ours["labels"] == [one["label"] for one in served if one["score"] > 0.5]
    if problem == "single_label":
        assert "Confusion matrix" in page(run) and "<td>green</td>" in page(run)
    cards = [folder, *[run.path / "adapter"] * (adapter == "lora")]
    first, *others = (run_card(one, monkeypatch)["classify"]("Add 1") for one in cards)
    assert all(one[0] == pytest.approx(first[0], abs=1e-5) for one in others)


def test_a_reward_model_of_ours_drives_grpo(tmp_path, monkeypatch):
    base, pairs = cases.policy(tmp_path / "base"), task_cases.preferences(12)
    task = {"type": "reward"}
    judge = new_run(tmp_path / "judge", base, pairs[:8], pairs[8:], task=task, merge=True)
    judge.submit()
    card = run_card(judge.path / "merged", monkeypatch)

    def score(prompt, answer):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        tokens = card["tokenizer"].apply_chat_template(turns, return_tensors="pt")
        return card["model"](**tokens).logits.item()

    scores = [
        {one: score(row["prompt"], row[one]) for one in ("chosen", "rejected")} for row in pairs
    ]
    assert predicted(judge) == [pytest.approx(one, abs=1e-5) for one in scores[8:]]
    margin = sum(one["chosen"] - one["rejected"] for one in scores[8:]) / 4
    assert judge.status()["eval_metrics"]["eval_margin"] == pytest.approx(margin, abs=1e-5)

    task = {"type": "grpo", "rewards": ["model"], "reward_model": str(judge.path / "merged")}
    task |= {"max_new_tokens": 4}
    train = {"learning_rate": 3e-3, "keep_best": True, "eval_steps": 4}
    sections = {"task": task, "train": train, "merge": True, "evaluate": True}
    rows = [{"prompt": row["prompt"]} for row in pairs]
    run = new_run(tmp_path / "policy", base, rows[:9], rows[9:], steps=12, **sections)
    run.submit()
    rewards = {line["step"]: line["eval_reward"] for line in run.lines() if "eval_reward" in line}
    trained = [line["reward"] for line in run.lines() if "loss" in line]
    assert sum(trained[-4:]) > sum(trained[:4])
    best = run.status()["result_step"]
    assert rewards[best] == max(rewards[step] for step in (4, 8, 12)) > rewards[0]
    shown = json.loads((run.path / "state/exhibits.json").read_text())["by_step"][str(best)]
    served = [score(one["prompt"], one["answer"]) for one in shown["answers"]]
    assert rewards[best] == pytest.approx(sum(served) / 3, abs=1e-5)
    evaluation = json.loads((run.path / "state/evaluation.json").read_text())["metrics"]
    assert evaluation["candidate"]["reward"] == pytest.approx(rewards[best], abs=1e-5)
    assert evaluation["base"]["reward"] == pytest.approx(rewards[0], abs=1e-5)
    assert all(title in page(run) for title in ("Answers over time", "Training reward_model"))
    assert str(tmp_path / "judge") not in (run.path / "merged/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "reward", "grpo"])
def test_a_series_is_gated_on_the_tasks_own_metric(task, tmp_path):
    """The classifier's second data has a label that its first model lacks."""
    base, section, metric = cases.policy(tmp_path / "base"), {"type": task}, "accuracy"
    rows = task_cases.preferences(40)
    if task == "classification":
        rows = cases.labelled(40, "single_label")
        rows[30:] = [row | {"label": "grey"} for row in rows[30:]]
    elif task == "grpo":
        rows, section, metric = cases.prompts(40), cases.grpo_task(tmp_path), "reward"
    retrain = {"gate": {"metric": metric, "margin": 100, "min_rows": 2}}
    run = new_run(tmp_path, base, rows[:20], rows[20:30], task=section, retrain=retrain)
    assert json.loads(run.cli("retrain", run.config, "--json"))["outcome"] == "promoted"
    tiny.write_jsonl(tmp_path / "train.jsonl", rows[:20] + rows[30:36])
    tiny.write_jsonl(tmp_path / "eval.jsonl", rows[20:30] + rows[36:])
    run.cli("retrain", run.config)
    verdict = run.status()["history"][-1]["verdict"]
    assert (verdict["metric"], verdict["rows"]) == (metric, 14) and verdict["checks"][0]["passed"]
    assert len(predicted(run)) == 14


@pytest.mark.parametrize(
    ("rows", "options", "task"),
    slow_except(
        [],
        [
            ("labels", (), "classification"),
            ("pairs", ("--task", "reward"), "reward"),
            ("sums", ("--task", "grpo"), "grpo"),
        ],
    ),
)
def test_init_writes_a_config_that_check_accepts(rows, options, task, tmp_path):
    records = {
        "labels": cases.labelled(30, "single_label"),
        "pairs": task_cases.preferences(30),
        "sums": tiny.rows(30),
    }[rows]
    run = new_run(tmp_path, base := tiny.model(tmp_path / "base"), records, records)
    run.cli("init", "train.jsonl", "--model", base, "--output", "new.yaml", *options)
    assert yaml.safe_load((tmp_path / "new.yaml").read_text())["task"]["type"] == task
    print(run.cli("check", "new.yaml", "slurm=null", "data.cache=cache"))


@pytest.mark.slow
def test_a_sweep_is_won_by_the_highest_reward(tmp_path):
    base, rows = cases.policy(tmp_path / "base"), cases.prompts(16)
    sweep = {"grid": {"task.loss": ["dapo", "grpo"], "train.learning_rate": [1e-6, 5e-3]}}
    run = new_run(tmp_path, base, rows[:10], rows[10:], task=cases.grpo_task(tmp_path), sweep=sweep)
    run.submit()
    ranked = json.loads(run.cli("compare", run.path, "--json"))["runs"]
    rewards = [one["metrics"]["eval_reward"] for one in ranked]
    assert [one["rank"] for one in ranked] == [1, 2, 3, 4]
    assert rewards == sorted(rewards, reverse=True) and rewards[0] > rewards[-1]


@pytest.mark.slow
def test_clients_share_one_head_whatever_labels_each_has(tmp_path):
    rows = cases.labelled(12, "single_label")
    (tmp_path / "clients").mkdir()
    for name in ("red", "green", "blue"):
        own = [row for row in rows if row["label"] == name]
        tiny.write_jsonl(tmp_path / f"clients/{name}.jsonl", own)
    sections = {"task": {"type": "classification"}, "data": {"train": "clients"}, "merge": True}
    sections["federated"] = {"rounds": 2, "client_fraction": 1}
    held_out = cases.labelled(6, "single_label", seed=1)
    run = new_run(tmp_path, tiny.encoder(tmp_path / "base"), rows, held_out, **sections)
    assert len(run.submit()["rounds"]) == 3
    labels = json.loads((run.path / "merged/config.json").read_text())["id2label"]
    assert labels == {"0": "blue", "1": "green", "2": "red"} and "Held-out macro_f1" in page(run)
