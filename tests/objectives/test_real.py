"""Real models learn from rewards and from labels."""

import json
import random

import peft
import pytest
import torch
import transformers

from tests import tiny
from tests.driver import ROOT, Run

pytestmark = pytest.mark.slow

WORDS = """apple river chair cloud tiger bread stone piano green house lemon train water horse glass
paper moon shirt garden pencil rabbit window bottle forest silver doctor summer candle bridge orange
mirror hammer island jacket kitten ladder market needle ocean pepper queen rocket snake table"""


def test_grpo_teaches_more_than_the_format(tmp_path):
    """Beside a run that is rewarded for any word of the list. Held-out rows have other words."""
    draw, words = random.Random(0), WORDS.split()

    def rows(count, among):
        lists = (draw.sample(among, 4) for _ in range(count))
        text = 'Words: {}. The third word is "'
        return [{"text": text.format(", ".join(own)), "answer": own[2]} for own in lists]

    train, held_out, found = rows(240, words[:30]), rows(100, words[30:]), {}
    for name, weights in (("both", [1, 0.2]), ("format", [0, 0.2])):
        task = {
            "type": "grpo",
            "rewards": ["exact_match", f"{ROOT}/examples/grpo/rewards.py:in_the_list"],
        }
        task |= {"reward_weights": weights, "answer_pattern": r"^\s*(\w+)", "max_new_tokens": 2}
        settings = {"batch_size": 8, "learning_rate": 2e-4, "schedule": "constant"}
        model = "HuggingFaceTB/SmolLM2-135M"
        run = Run(tmp_path / name, model, steps=30, task=task, train=settings, adapter={"r": 8})
        tiny.write_jsonl(tmp_path / name / "train.jsonl", train)
        tiny.write_jsonl(tmp_path / name / "eval.jsonl", held_out)
        run.submit()
        found[name] = [line for line in run.lines() if "eval_loss" in line]
        print(name, *found[name], [round(one.get("reward", 0), 2) for one in run.lines()], sep="\n")
    (before, after), (_, control) = found.values()
    assert control["eval_reward_in_the_list"] >= 0.9
    right = "eval_reward_exact_match"
    assert after[right] >= 0.3 + max(before[right], control[right])


def test_a_classifier_on_dolly_is_as_accurate_as_plain_peft(real_data, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    rows = [json.loads(line) for line in (real_data / "dolly/dolly.jsonl").open()]
    rows = [*{row["instruction"].casefold(): row for row in rows}.values()]
    train, held_out = rows[300:], rows[:300]
    settings = {"batch_size": 16, "learning_rate": 1e-3, "schedule": "linear"}
    sections = {"task": {"type": "classification"}, "data": {"max_length": 64}, "merge": True}
    run = Run(tmp_path, name, steps=220, train=settings, adapter={"r": 16}, **sections)
    tiny.write_jsonl(tmp_path / "train.jsonl", train)
    tiny.write_jsonl(tmp_path / "eval.jsonl", held_out)
    run.submit()
    ours = run.status()["eval_metrics"]

    def accuracy(classify):
        given = classify([row["instruction"] for row in held_out], truncation=True, batch_size=32)
        right = (one["label"] == row["category"] for one, row in zip(given, held_out, strict=True))
        return sum(right) / len(held_out)

    served = accuracy(transformers.pipeline("text-classification", str(run.path / "merged")))
    plain = accuracy(_plain_classifier(name, train, tmp_path / "plain"))
    print(ours, f"pipeline {served:.4f}, plain {plain:.4f}")
    assert served == pytest.approx(ours["eval_accuracy"])
    assert served >= plain - 0.03 > 0.5  # One standard error of 300 rows.


def _plain_classifier(name, rows, folder):
    labels = sorted({row["category"] for row in rows})
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, model_max_length=64)
    torch.manual_seed(0)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, id2label=dict(enumerate(labels))
    )
    adapter = peft.LoraConfig(task_type="SEQ_CLS", r=16, lora_alpha=32, target_modules="all-linear")
    examples = [
        {**tokenizer(row["instruction"], truncation=True), "label": labels.index(row["category"])}
        for row in rows
    ]
    arguments = transformers.TrainingArguments(
        str(folder),
        **{"max_steps": 220, "per_device_train_batch_size": 16, "learning_rate": 1e-3},
        **{"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True},
    )
    model = peft.get_peft_model(base, adapter)
    transformers.Trainer(
        model, arguments, train_dataset=examples, processing_class=tokenizer
    ).train()
    merged = model.merge_and_unload().eval()
    return transformers.pipeline("text-classification", merged, tokenizer=tokenizer)
