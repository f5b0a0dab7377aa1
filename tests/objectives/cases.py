"""Rows, rewards and models for GRPO, classifiers and reward models."""

import json
import random

import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.training import runs

REWARDS = '''
import json
from pathlib import Path


def vowels(prompts, completions, completion_ids, number, trainer_state, log_metric, **_):
    """Notes each group. That of row 2 is flat."""
    name = f"{trainer_state.global_step}-{number[0]}.json"
    (folder := Path(__file__).parent / "sampled").mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(completion_ids))
    log_metric("number", number[0])
    return [sum(token % 3 == 0 for token in ids) * (number[0] != 2) for ids in completion_ids]


async def short(completions, number, **_):
    return [None if number[0] in (1, 2) else -len(text[0]["content"]) / 4 for text in completions]
'''


def prompts(count, first=0):
    return [
        {"prompt": [{"role": "user", "content": row["prompt"]}], "number": number}
        for number, row in enumerate(tiny.rows(count, first), first)
    ]


def policy(folder, architecture="llama", **settings):
    """Its answers end after a few tokens, at different lengths."""
    tiny.model(folder, architecture, tie_word_embeddings=False, **settings)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][2] *= 8
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def grpo_task(folder, **task):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "mine.py").write_text(REWARDS)
    rewards = [f"{folder}/mine.py:{name}" for name in ("vowels", "short")]
    settings = {"rewards": rewards, "reward_weights": [1, 0.5], "samples": 4, "max_new_tokens": 9}
    return {"type": "grpo", **settings, **task}


def grpo_run(folder, base, task=(), train=(), **sections):
    train = {"steps": 4, "batch_size": 3, "warmup_steps": 0, "learning_rate": 5e-4, **dict(train)}
    task = grpo_task(folder, **dict(task))
    return runs.new_run(
        folder, base, prompts(4), prompts(3, 10), task=task, train=train, **sections
    )


def sampled(folder):
    """The ids of each group, by the steps done before it and its row."""
    return {path.stem: json.loads(path.read_text()) for path in (folder / "sampled").iterdir()}


def labelled(count, problem, seed=0):
    draw, rows = random.Random(seed), []
    for number, row in enumerate(tiny.rows(count, seed)):
        label = {
            "single_label": ["red", "green", "blue", "red"][number % 4],
            "multi_label": [name for place, name in enumerate("abc") if (number + 1) >> place & 1],
            "regression": round(draw.uniform(-1, 2), 2),
        }[problem]
        rows.append({"text": row["prompt"], "text_pair": row["completion"], "label": label})
    return rows


def logits(model, tokenizer, rows):
    """One row at a time."""
    pairs = (tokenizer(row["text"], row["text_pair"], return_tensors="pt") for row in rows)
    return torch.cat([model(**pair).logits for pair in pairs])
