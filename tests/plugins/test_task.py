"""A user's whole task, with that of the example."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import torch

from launcher.artifacts import hub
from launcher.config.loading import load
from launcher.data import cache_key, prepare, rows, sources
from launcher.errors import InputError
from launcher.evaluation.results import OF_STAGE, Evaluation
from launcher.series import gate
from tests import reference
from tests.driver import ROOT
from tests.safety.commands import launch
from tests.training import runs

EXAMPLES = ROOT / "examples/plugins"
SOURCE = EXAMPLES / "new_task/multiple_choice.py"
ROWS, HELD_OUT = (
    list(map(json.loads, (SOURCE.parent / name).read_text().splitlines()))
    for name in ("train.jsonl", "held_out.jsonl")
)


@pytest.fixture
def project(llama, tmp_path):
    folder = shutil.copytree(SOURCE.parent, tmp_path / "project")
    (folder / "tiny.yaml").write_text(
        f"extends: run.yaml\noutput: run\nmodel: {{name: {llama}}}\ndata: {{cache: cache}}\n"
        "train: {steps: 3, learning_rate: 2e-3}\n"
    )
    return folder


def edit(project, old, new):
    file = project / SOURCE.name
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def tried(project, *overrides):
    """What `check` does with the task, without the model."""
    config = load(project / "tiny.yaml", overrides).config
    config.task.measured(config)
    rows.check_rows(config, sources.locate(config))
    model = hub.pin(config.model.name)
    data = cache_key.pin(config, model)
    summary = prepare.summarize(config, model, data)
    config.task.try_user_code(config, model, data, summary.vocabulary)
    return summary, data.cache


def multiple_choice(model, tokenizer, rows):
    losses = []
    for row in rows:
        prompt, scores = tokenizer.encode(f"Question: {row['question']}\nAnswer:"), []
        for choice in row["choices"]:
            answer = tokenizer.encode(f" {choice}", add_special_tokens=False)
            labels = torch.tensor([[-100] * len(prompt) + answer])
            scores.append(-model(input_ids=torch.tensor([prompt + answer]), labels=labels).loss)
        right = torch.tensor(row["choices"].index(row["answer"]))
        losses.append(torch.nn.functional.cross_entropy(torch.stack(scores) / 0.5, right))
    return torch.stack(losses).mean()


@pytest.mark.parametrize("name", ["custom_loss", "new_task"])
def test_an_example_is_short_and_sound(name):
    [file] = (EXAMPLES / name).glob("*.py")
    assert len(file.read_text().splitlines()) <= 60
    config = load(EXAMPLES / name / "run.yaml").config
    assert rows.check_rows(config, sources.locate(config)) == []


@pytest.mark.ranks
def test_two_ranks_resume_and_match_one_process_and_the_reference(llama, tmp_path):
    task, train = {"type": f"{SOURCE}:MultipleChoice", "temperature": 0.5}, ROWS[:7]
    one, two = (
        runs.new_run(tmp_path / name, llama, train, HELD_OUT, task=task, train={"steps": 4})
        for name in ("one", "two")
    )
    assert runs.train(one)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    expected = reference.train(llama, train, HELD_OUT, lora, one.config().train, multiple_choice)
    runs.assert_matches_reference(one, expected)
    assert len(runs.column(one, "eval_accuracy")) == 2
    assert not runs.train(two, "zero3", 2, stop_after_lines=3)
    assert runs.train(two, "zero3", 2)
    runs.assert_same_run(two, one)


@pytest.mark.ranks
def test_it_is_merged_and_evaluated_with_the_stored_source(project):
    gated = "retrain.gate.metric=acuracy"
    done = launch(project, f"check tiny.yaml {gated}")
    assert done.code == 2 and 'Did you mean "accuracy"' in " ".join(done.err.split()), done
    assert (done := launch(project, "submit tiny.yaml")).code == 0, done
    run = runs.RunFolder(project / "run")
    assert (run.merged / "config.json").exists()
    settings = run.config().retrain.gate.model_copy(update={"metric": "accuracy"})
    assert gate.judge(settings, run.read(OF_STAGE, Evaluation)).metric == "accuracy"

    (project / SOURCE.name).unlink()
    assert (done := launch(project, "evaluate run --json")).code == 0, done
    last = runs.metrics(run)[-1]
    expected = {"loss": last["eval_loss"], "accuracy": last["eval_accuracy"]}
    assert json.loads(done.out)["metrics"]["candidate"] == pytest.approx(expected, abs=1e-4)

    for command in ("status", "logs", "cancel"):
        words = [sys.executable, "-X", "importtime", "-m", "launcher", command, run.path]
        done = subprocess.run(words, capture_output=True, text=True, cwd=ROOT)
        assert "launcher.runs.folder" in done.stderr and "Traceback" not in done.stderr
        assert " torch\n" not in done.stderr


def test_its_source_and_options_name_the_cache(project):
    first, other = tried(project)[1], tried(project, "task.temperature=2")[1]
    edit(project, "Question:", "Q:")
    assert len({first, other, tried(project)[1]}) == 3


def test_the_plan_accounts_for_columns_and_long_rows(project):
    runs.tiny.write_jsonl(project / "train.jsonl", [row | {"id": 1} for row in ROWS])
    summary, _ = tried(project, "data.max_length=70", "data.long_rows=drop")
    assert summary.unused_columns == ["id"]
    assert summary.dropped and summary.examples + summary.eval_examples + summary.dropped == 16
    assert [text for text, trained in summary.example if trained] == [
        f" {choice}" for choice in ROWS[0]["choices"]
    ]


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("task.temprature=1", 'task.temprature: is not an option .* Did you mean "temperature"'),
        ("task.temperature=-1", "task.temperature: must be greater than 0"),
        ("task.key=hf_" + "aB3" * 12, "task.key: this looks like a secret"),
        ("data.template=alpaca", "data.template: is not used by multiple_choice.py:"),
        ("data.max_length=9", "answer starts beyond data.max_length"),
    ],
)
def test_a_wrong_setting_is_refused(project, override, problem):
    with pytest.raises(InputError, match=problem):
        tried(project, override)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("(CustomTask)", "", r"py:9: MultipleChoice must be a subclass"),
        ("def loss", "def los", "must define loss"),
        ('"higher"', "True", "which way each metric is better"),
        ("!= 1", "== 1", "train.jsonl:1: the answer must be exactly one"),
        ('row["choices"].count', 'row["options"].count', r"jsonl:1: .*py:16: KeyError"),
        ("TokenSequence.of(", "dict(a=", "positional argument follows"),
        ('choice == row["answer"]', "choice", r"py:14: MultipleChoice.encode must give a finite"),
        ("(0)[right]", "(0)", r"jsonl:1: .*py:28: MultipleChoice.loss must .* shape \(2,\)"),
        ("(0)[right]", "(0)[9]", r"jsonl:1: .*py:30: IndexError"),
        ("(0)[right]", "(0)[right].detach()", "has no gradient"),
        ('{"accuracy": scores', '{"acc": scores', "keys of `metrics`"),
        ("scores.argmax() == right", "scores", 'one finite number as "accuracy"'),
    ],
)
def test_a_fault_in_the_code_is_named_with_its_line(project, old, new, problem):
    edit(project, old, new)
    with pytest.raises(InputError, match=problem):
        tried(project)


def test_the_task_of_the_docs_works(project):
    page = (ROOT / "docs/extending.md").read_text()
    (project / "mine.py").write_text(
        page.partition("# mine.py: ")[2].split("\n", 1)[1].split("```")[0]
    )
    pairs = ROOT / "examples/dpo"
    summary, _ = tried(
        project,
        "task=null",
        f"task={{type: '{project}/mine.py:Margin', margin: 1}}",
        f"data={{train: {pairs}/train.jsonl, eval: {pairs}/held_out.jsonl}}",
    )
    assert summary.examples == len((pairs / "train.jsonl").read_text().splitlines())
    assert summary.stop_token_ids
