"""GRPO's steps per second, beside TRL's `GRPOTrainer`.

    python -m benchmarks.grpo gsm8k.jsonl

Both get the same model, adapter, prompts, group size and limit, and a reward that differs within
every group, so that no backward pass is skipped. Each is a new process, and they take turns. The
first step is not counted. TRL's activation checkpointing is turned off, which makes it faster.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.turns import LAUNCHER, print_table, spread

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, RATE = 2, 8, 1e-5
ADAPTER = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
REWARD = """
def varied(completion_ids, **_):
    return [len(set(ids)) / len(ids) + sum(ids) % 97 / 1e4 for ids in completion_ids]
"""
PEER = f"""
import json, sys, time
import peft, torch, transformers, trl
from datasets import Dataset

folder, most, steps = sys.argv[1], *map(int, sys.argv[2:])
ends = []
{REWARD}

class Clock(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        ends.append(time.perf_counter())

settings = trl.GRPOConfig(
    folder + "/trl", use_cpu=True, bf16=False, report_to=[], save_strategy="no", logging_steps=1,
    gradient_checkpointing=False, shuffle_dataset=False, max_steps=steps,
    num_generations={SAMPLES}, per_device_train_batch_size={PROMPTS * SAMPLES},
    max_completion_length=most, learning_rate={RATE},
)
trainer = trl.GRPOTrainer(
    transformers.AutoModelForCausalLM.from_pretrained("{MODEL}", dtype=torch.float32), varied,
    settings, Dataset.from_list([json.loads(line) for line in open(folder + "/train.jsonl")]),
    peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **{ADAPTER}), callbacks=[Clock()],
)
trainer.train()
lengths = [line["completions/mean_length"] for line in trainer.state.log_history[1:steps]]
with open(folder + "/peer.json", "w") as file:
    json.dump([(ends[-1] - ends[0]) / (steps - 1), sum(lengths) / len(lengths)], file)
"""


def quietly(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def ours(folder: Path, most: int, steps: int) -> tuple[float, float]:
    """A step's seconds, and an answer's tokens."""
    task = {"type": "grpo", "rewards": ["mine.py:varied"], "samples": SAMPLES}
    config = {
        "output": tempfile.mkdtemp(dir=folder),
        "model": {"name": MODEL},
        "task": task | {"max_new_tokens": most},
        "data": {"train": "train.jsonl", "cache": "cache", "shuffle": False},
        "adapter": ADAPTER,
        "train": {"batch_size": PROMPTS, "steps": steps, "learning_rate": RATE},
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    quietly(*LAUNCHER, "submit", folder / "run.yaml")
    lines = [*map(json.loads, Path(config["output"], "metrics.jsonl").read_text().splitlines())][1:]
    assert not any(line["flat_groups"] for line in lines)
    return fmean(line["seconds"] for line in lines), fmean(line["answer_length"] for line in lines)


def theirs(folder: Path, most: int, steps: int) -> tuple[float, float]:
    quietly(sys.executable, "-c", PEER, folder, most, steps)
    seconds, length = json.loads((folder / "peer.json").read_text())
    return seconds, length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--lengths", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=1)
    options, table = parser.parse_args(), []
    rows = options.data.read_text(encoding="utf-8").splitlines()[: PROMPTS * options.steps]
    asked = ({"prompt": [{"role": "user", "content": json.loads(r)["question"]}]} for r in rows)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in asked))
        (folder / "mine.py").write_text(REWARD)
        for most in options.lengths:
            given = folder, most, options.steps
            turns = [(ours(*given), theirs(*given)) for _ in range(options.repeats)]
            table += [
                [
                    str(most),
                    trainer,
                    f"{fmean(turn[place][1] for turn in turns):.0f}",
                    spread((turn[place][0] for turn in turns), 1),
                    spread((turn[place][0] / turn[0][0] for turn in turns), 2),
                ]
                for place, trainer in enumerate(("launcher", "TRL"))
            ]
    print_table(["Limit", "Trainer", "Tokens an answer", "Seconds a step", "Times ours"], table)


if __name__ == "__main__":
    main()
