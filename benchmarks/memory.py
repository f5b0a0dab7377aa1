"""The memory that `check` estimates for a rank, beside the peak that a short run on CPUs reaches.

python -m benchmarks.memory [--all] [CASE ...]

The models are random, and narrow and deep, so that they take much memory for little arithmetic.
The peak is the kernel's figure for the run's largest process, taken from outside.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import turns

TOLERANCE = 0.2
ROWS, PROMPT, ANSWER, WORDS = 4, 440, 64, 4000

_SHAPE = {
    **{"vocab_size": 151936, "hidden_size": 384, "intermediate_size": 1024},
    **{"num_hidden_layers": 16, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64},
    **{"bos_token_id": 0, "pad_token_id": 0, "eos_token_id": 1},
}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {},
    "gemma2": {"vocab_size": 256000, "num_hidden_layers": 12},
    "qwen3_moe": {
        **{"vocab_size": 32768, "num_hidden_layers": 12},
        **{"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 192},
    },
    "qwen3_5_text": {
        **{"num_hidden_layers": 8, "linear_num_key_heads": 3, "linear_num_value_heads": 6},
        **{"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    },
}
CASES = {
    "dense": ("llama", ""),
    "gemma-2": ("gemma2", ""),
    "mixture": ("qwen3_moe", "adapter.experts=false"),
    "adapted-experts": ("qwen3_moe", "adapter.experts=true"),
    "hybrid": ("qwen3_5_text", ""),
}
# DeepSpeed fetches ahead only from the third step on.
FURTHER_CASES = {
    "checkpointed": ("gemma2", "engine.activation_checkpointing=true"),
    "dropout": ("llama", "adapter.lora_dropout=0.05"),
    "nf4": ("llama", "model.quantize=nf4"),
    "all-weights": ("llama", "adapter.type=none"),
    "fsdp": ("qwen3_moe", "engine.type=fsdp engine.ranks_per_node=2"),
    "zero3": ("qwen3_moe", "engine.type=zero3 engine.ranks_per_node=2 train.steps=3"),
}


def write_models(kinds: dict[str, dict[str, Any]], folder: Path) -> Path:
    """In bfloat16, as releases are, with a tokenizer that has one token for each word."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
    from transformers.utils import logging

    logging.disable_progress_bar()
    words = ["<pad>", "<end>", "user", "assistant", *(f"w{number}" for number in range(WORDS))]
    plain = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    plain.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=plain, eos_token="<end>")
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn.role }} {{ turn.content }} <end> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    for kind, shape in kinds.items():
        torch.manual_seed(0)
        settings = AutoConfig.for_model(kind, **_SHAPE | shape)
        AutoModelForCausalLM.from_config(settings).bfloat16().save_pretrained(folder / kind)
        tokenizer.save_pretrained(folder / kind)
    return folder


def estimated_and_measured(
    model: Path,
    overrides: list[str],
    folder: Path,
    data: tuple[int, int, int] = (3 * ROWS, PROMPT, ANSWER),
) -> tuple[int, int, int]:
    """The estimate, the peak from outside, and the peak that the run itself recorded.

    `data` is the number of rows, and the words of each prompt and answer.
    """
    draw, (count, prompt, answer) = random.Random(0), data

    def text(words: int) -> str:
        return " ".join(f"w{draw.randrange(WORDS)}" for _ in range(words))

    rows = ({"prompt": text(prompt), "completion": text(answer)} for _ in range(count))
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "output": "run",
        "model": {"name": str(model), "train_end_token": False},
        "data": {"train": "train.jsonl", "cache": "cache"},
        "train": {"batch_size": ROWS, "steps": 2},
        "engine": {"token_budget": 2048},
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    peak = turns.launcher(folder / "run.yaml", folder / "run", overrides).finish()
    command = [*turns.LAUNCHER, "status", str(folder / "run"), "--json"]
    status = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return status["estimated_memory"], peak, status["peak_memory"]


def main() -> None:
    known = CASES | FURTHER_CASES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="also other settings and engines")
    parser.add_argument("cases", nargs="*", help=", ".join(known))
    options = parser.parse_args()
    cases = {name: known[name] for name in options.cases or (known if options.all else CASES)}
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    errors = []

    def lines(models: Path) -> Iterator[list[str]]:
        for name, (kind, overrides) in cases.items():
            with tempfile.TemporaryDirectory() as folder:
                sizes = estimated_and_measured(models / kind, overrides.split(), Path(folder))
            errors.append(sizes[0] / sizes[1] - 1)
            yield [name, *(f"{size >> 20:,}" for size in sizes), f"{errors[-1]:+.0%}"]

    with tempfile.TemporaryDirectory() as models:
        kinds = {kind: MODELS[kind] for kind, _ in cases.values()}
        turns.in_own_process(partial(write_models, kinds), Path(models))
        header = ["Case", "Estimated, MiB", "Measured, MiB", "In the metrics, MiB", "Error"]
        turns.print_table(header, lines(Path(models)))
    sys.exit(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    main()
