"""QLoRA against plain PEFT."""

import math

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

from launcher.distributed.control import Control
from launcher.stages import worker
from tests import reference, tiny
from tests.ranks import on_ranks
from tests.training import runs

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "num_key_value_heads": 4}


def _train_as_with_avx512_bf16(world, run):
    import bitsandbytes

    bitsandbytes.nn.modules.has_avx512bf16 = lambda: True
    return worker.train(run, world, Control())


def _base(folder, bias):
    tiny.model(folder, attention_bias=bias, mlp_bias=bias, **WIDE)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {key: 0.1 * torch.randn_like(one) for key, one in tensors.items() if "bias" in key}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.mark.parametrize("bias", [False, True])
def test_passes_without_gradients_leave_qlora_its_gradients_on_any_cpu(bias, tmp_path):
    base = _base(tmp_path / "base", bias)
    train = {"steps": 2, "warmup_steps": 0, "weight_decay": 0, "max_grad_norm": 1e9}
    train |= {"schedule": "constant", "eval_steps": 1}
    run = runs.new_run(tmp_path, base, model={"quantize": "nf4"}, train=train)
    assert on_ranks(1, _train_as_with_avx512_bf16, run) == [True]

    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = reference.base(base, quantization_config=nf4, device_map="cpu")
    torch.manual_seed(3)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(model, lora).train()
    parameters = [one for one in model.parameters() if one.requires_grad]
    optimizer, norms = torch.optim.AdamW(parameters, lr=2e-3, weight_decay=0), []
    for rows in runs.ROWS[:6], runs.ROWS[6:12]:
        model(**reference.padded(tiny.tokenizer(), rows)).loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(parameters, math.inf).item())
        optimizer.step()
        optimizer.zero_grad()
    assert runs.column(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    loss = reference.loss(model, tiny.tokenizer(), runs.HELD_OUT)
    assert runs.column(run, "eval_loss")[-1] == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_quantized_policy_starts_as_its_own_reference(kind, tmp_path):
    pairs = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "No idea."}
        for row in runs.ROWS
    ]
    sections = {"model": {"quantize": kind}, "task": {"type": "dpo"}}
    sections["train"] = {"steps": 1, "warmup_steps": 0}
    run = runs.new_run(tmp_path, _base(tmp_path / "base", True), pairs[:6], pairs[6:8], **sections)
    assert on_ranks(1, _train_as_with_avx512_bf16, run) == [True]
    assert runs.column(run, "loss") == pytest.approx([math.log(2)], abs=1e-5)
