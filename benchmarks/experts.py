"""An adapter on a mixture's experts: speed and peak memory on a CPU, beside plain PEFT's.

python -m benchmarks.experts [TRAINER ...] [--tokens N] [--steps N]

The model is a random Qwen3-MoE. All trainers run the same loop, and differ only in the experts.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import turns
from benchmarks.turns import MIB, spread

TRAINERS = ("peft", "peft-checkpointed", "launcher")
MODEL = {
    "vocab_size": 1024,
    "hidden_size": 1024,
    "moe_intermediate_size": 384,
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
"""Its experts have 1,152 MiB in float32."""
_ROW = 256


def train(trainer: str, tokens: int, steps: int, metrics: Path) -> None:
    import peft
    import torch
    import transformers

    from launcher.models.experts import fuse_experts

    torch.manual_seed(0)
    base = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**MODEL))
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    adapter = peft.LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=stacks)
    model = peft.get_peft_model(base, adapter).train()
    if trainer == "peft-checkpointed":
        base.activation_checkpointing_enable()
    elif trainer == "launcher":
        fuse_experts(model)
    trained = [one for one in model.parameters() if one.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    ids = torch.randint(MODEL["vocab_size"], (max(tokens // _ROW, 1), _ROW))
    for _ in range(steps):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with metrics.open("a") as file:
            print(json.dumps({"loss": loss.item()}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("trainers", nargs="*", default=TRAINERS, help=", ".join(TRAINERS))
    parser.add_argument("--tokens", type=int, default=1024, help=f"a step, in rows of {_ROW}")
    parser.add_argument("--steps", type=int, default=3, help="timed ones, after the first")
    parser.add_argument("--metrics", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.trainers) - set(TRAINERS):
        parser.error(f"there is no trainer {min(unknown)}")
    if options.metrics:
        train(options.trainers[0], options.tokens, 1 + options.steps, options.metrics)
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        trainers = {}
        for name in dict.fromkeys(["peft", *options.trainers]):
            metrics = Path(folder, name)
            command = [sys.executable, "-m", "benchmarks.experts", name, f"--metrics={metrics}"]
            command += [f"--tokens={options.tokens}", f"--steps={options.steps}"]
            trainers[name] = turns.Trainer(command, metrics, metrics.with_suffix(".log"))
        peaks = turns.alternate(trainers, range(1, options.steps + 2))
        gap = turns.largest_gap(trainers.values())
    rows = []
    for name, trainer in trainers.items():
        pairs = zip(trainers["peft"].seconds[1:], trainer.seconds[1:], strict=True)
        speed = spread((usual / own for usual, own in pairs), 2)
        share = peaks[name] / peaks["peft"]
        rows.append([f"`{name}`", speed, f"{peaks[name] / MIB:,.0f}", f"{share:.2f}"])
    turns.print_table(["Trainer", "Speed against PEFT", "Peak MiB", "Peak against PEFT"], rows)
    turns.require_agreement(gap)


if __name__ == "__main__":
    main()
