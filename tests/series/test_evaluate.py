"""The figures that the gate went by, against plain transformers and PEFT."""

import json

import pytest
import yaml

from launcher.evaluation.results import OF_STAGE, Evaluation
from launcher.runs.folder import RunFolder
from tests import tiny
from tests.series.team import COLOURS, Team, rows

pytestmark = pytest.mark.ranks


def plain_scores(base, adapter, rows):
    """The loss and the greedy answers, one row at a time."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer()
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    total, count, answers = 0.0, 0, []
    for row in rows:
        prompt = tokenizer.encode(
            f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n"
        )
        answer = tokenizer.encode(row["completion"] + "<|im_end|>")
        labels = torch.tensor([[-100] * len(prompt) + answer])
        with torch.no_grad():
            total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
        count += len(answer)
        ids = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=2 * len(answer) + 32)
        answers.append(tokenizer.decode(ids[0, len(prompt) :]).removesuffix("<|im_end|>"))
    return total / count, answers


def test_three_models_score_as_in_plain_peft(past, series, llama):
    evaluation, rows = series.run("run-0003").read(OF_STAGE, Evaluation), past.held_out
    adapters = [None, *(series.run(name).adapter for name in ("run-0002", "run-0003"))]
    for role, adapter in zip(("base", "current", "candidate"), adapters, strict=True):
        loss, answers = plain_scores(llama, adapter, rows)
        right = sum(given == row["completion"] for given, row in zip(answers, rows, strict=True))
        expected = {"loss": loss, "exact_match": right / len(rows)}
        assert evaluation.metrics[role] == pytest.approx(expected, abs=1e-5)
        assert [sample.answers[role] for sample in evaluation.samples] == answers
    assert evaluation.metrics["current"]["exact_match"] > evaluation.metrics["base"]["exact_match"]


@pytest.mark.slow
@pytest.mark.slurm
def test_command_scores_other_rows_in_a_job_and_leaves_the_gates_figures(
    series, llama, cluster, tmp_path
):
    rows = [{"prompt": "1: sky", "completion": "blunt"}, {"prompt": "2: rose", "completion": "x"}]
    (tmp_path / "other.json").write_text(json.dumps(rows))  # all on one line
    run, team = series.run("run-0003"), Team(tmp_path, llama, cluster)
    before = run.read(OF_STAGE, Evaluation)
    command = """evaluate.command=test -f $LAUNCHER_MODEL/config.json && echo '{"a": {"b": 2}}'"""
    settings = ["data.eval=other.json", "evaluate.answer_pattern=^(...)", command]
    found = json.loads(team.cli("evaluate", series.path, *settings, "--json"))
    loss, _ = plain_scores(llama, series.run("run-0001").adapter, rows)
    expected = {"loss": loss, "exact_match": 0.5, "a/b": 2}
    assert found["metrics"]["current"] == pytest.approx(expected, abs=1e-5)
    assert run.read(OF_STAGE, Evaluation) == before


@pytest.mark.slurm
def test_other_rows_are_checked_before_the_queue(series, llama, cluster, tmp_path):
    said = Team(tmp_path, llama, cluster).cli("evaluate", series.path, "data.eval=no.json", code=2)
    assert "no.json: no such file" in said
    assert not list(series.path.glob("*/logs/asked"))


def preferences(row):
    return {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "mauve"}


def passages(row):
    wrong = [colour for colour in COLOURS.values() if colour != row["completion"]]
    return {"query": row["prompt"], "pos": [row["completion"]], "neg": wrong}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "sections"),
    [
        (preferences, {"task": {"type": "dpo"}}),
        (passages, {"task": {"type": "embedding"}}),
        (passages, {"task": {"type": "reranker"}}),
        (dict, {"adapter": {"type": "none"}}),
        (dict, {"federated": {"rounds": 2, "client_fraction": 1.0}}),
    ],
    ids=["dpo", "embedding", "reranker", "full", "federated"],
)
def test_every_kind_of_run_is_gated_by_the_figures_of_its_training(
    tmp_path, llama, shape, sections
):
    (tmp_path / "parts").mkdir()
    for part in (1, 2):
        some = rows(range(100 * part, 100 * part + 16))
        tiny.write_jsonl(tmp_path / "parts" / f"{part}.jsonl", map(shape, some))
    team = Team(tmp_path, llama)
    settings = yaml.safe_load(team.config.read_text()) | {
        "data": {"train": "parts", "eval_size": 8},
        "adapter": {"r": 4},
        "train": {"batch_size": 8, "steps": 8, "learning_rate": 3e-3},
    }
    team.config.write_text(yaml.safe_dump(settings | sections))
    outcome = team.retrain()["outcome"]
    run = RunFolder(team.output / "run-0001")
    lines = [json.loads(line) for line in run.metrics.read_text().splitlines() if "eval_" in line]
    metrics = run.read(OF_STAGE, Evaluation).metrics
    for role, line in (("base", lines[0]), ("candidate", lines[-1])):
        expected = {key[5:]: value for key, value in line.items() if key.startswith("eval_")}
        assert {name: metrics[role][name] for name in expected} == pytest.approx(expected, abs=1e-5)
    # A tiny random reranker may learn nothing that holds for other rows.
    assert outcome == ("promoted" if lines[-1]["eval_loss"] < lines[0]["eval_loss"] else "rejected")
    assert team.retrain()["action"] == "unchanged"
    team.cli("report", team.output)
    page = (team.output / "report.html").read_text()
    assert ("<h2>Rounds" in page) == ("federated" in sections)
