"""A loaded model takes the best way of attending that is right for it."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.models.attention.blockwise import BLOCKWISE
from launcher.models.batcher import attention_of
from launcher.tasks.causal import MicroBatch, all_labelled
from launcher.tasks.sft import Sft

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SIZES = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXAMPLES = [np.r_[5:12, np.arange(length) * step % 60] for step, length in [(7, 40), (11, 13)]]


def adapted(architecture, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **SIZES | HEADS | WINDOWS | settings)
    base = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    adapter = peft.LoraConfig(
        target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(base, adapter).eval()


def gradient(model, loss):
    trained = [one for one in model.parameters() if one.requires_grad]
    return torch.cat([one.flatten().cpu() for one in torch.autograd.grad(loss, trained)])


def error_against_transformers(model, device, dtype):
    """Of the adapter's gradient after the trials, relative to eager attention in float32."""
    rows = [torch.from_numpy(ids)[None] for ids in EXAMPLES]
    expected = gradient(model, sum(model(r, labels=r).loss * (r.numel() - 1) for r in rows))
    for one in model.parameters():
        one.data = one.data.to(device, one.dtype if one.requires_grad else dtype)
    task = Sft(model.to(device), dtype, device)
    assert not task.verify(task.module) and task.batching.mode == "packed" and task.shares
    sharing = task.batcher.own_lengths.scaling
    batch = MicroBatch.of([all_labelled(ids) for ids in EXAMPLES], 0, device, sharing)
    return (gradient(model, task.module(batch).sum()) - expected).norm() / expected.norm()


def test_a_way_that_is_wrong_only_in_the_model_is_dropped_and_rows_stay_packed():
    def attend(query, key, value, sinks, kind, packing):
        in_a_model = bool(packing.windows)
        return BLOCKWISE.attend(query, key, value, sinks, kind, packing) * (1 - 2 * in_a_model)

    model = adapted("gemma2", attn_logit_softcapping=0.05)
    attention = attention_of(model.get_base_model())
    attention.fused = [replace(BLOCKWISE, name="Planted", attend=attend)]
    assert error_against_transformers(model, CPU, torch.float32) < 1e-4
    (note,) = attention.notes
    assert note.startswith("Planted is off, because the model's outputs")
    assert attention.names == [BLOCKWISE.name]


def test_a_way_that_gives_neighbours_a_weight_of_zero_is_not_taken_for_a_leak():
    """So does FlexAttention within a block, and 0 times the probe's NaN is NaN."""

    def attend(query, key, value, *others):
        return BLOCKWISE.attend(query, key, value, *others) + 0 * value.sum()

    model = adapted("gemma2")
    attention = attention_of(model.get_base_model())
    attention.fused = [replace(BLOCKWISE, name="Fused", attend=attend)]
    assert error_against_transformers(model, CPU, torch.float32) < 1e-4
    assert (attention.names, attention.notes) == (["Fused"], [])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gemma3_text", {"head_dim": 256}),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2}),
    ],
    ids=["heads of 256", "sinks"],
)
def test_a_gpu_attends_in_one_call_and_gives_transformers_gradients(architecture, settings):
    model = adapted(architecture, **settings)
    assert error_against_transformers(model, GPU, torch.bfloat16) < 0.05
    attention = attention_of(model.get_base_model())
    assert (attention.names, attention.notes) == (["FlashAttention"], [])
