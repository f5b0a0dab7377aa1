"""Packing and chunked logits are used only where the model proves them right."""

import pytest
import torch

from launcher.data.cache import Prepared
from launcher.models import attention
from launcher.models.loading import load
from launcher.tasks.causal import MicroBatch
from launcher.tasks.sft import Sft
from tests import reference, tiny
from tests.training import runs

CPU = torch.device("cpu")
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def task_on(base, folder, change=lambda model: None):
    run = runs.new_run(folder, base)
    model, weights = load(run.config(), run.plan().model, None, [], CPU)
    for parameter in model.parameters():
        weights.place(parameter, CPU)
    change(model.get_base_model())
    task = Sft(model, torch.float32, CPU)
    task.module.eval()
    return task, task.verify(task.module), Prepared(run.plan().data.cache).eval


def mean_loss(task, examples):
    indices = list(range(len(examples)))
    task.module.train()  # The base's dropout must be off all the same.
    total = task.module(task.micro_batch(examples, [indices], 0)).sum()
    return total.item() / task.count(examples, indices)


@pytest.mark.parametrize(
    ("architecture", "settings", "packs"),
    [
        ("gpt_oss", {"sliding_window": 8, **EXPERTS}, True),  # Attention sinks.
        ("mistral", {"sliding_window": 8}, True),
        ("granite", {"logits_scaling": 4.0, "attention_dropout": 0.5}, True),
        ("cohere", {"logit_scale": 0.5}, True),
        ("llama4_text", {"intermediate_size_mlp": 32, **EXPERTS}, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, True),
    ],
)
def test_the_loss_is_the_models_own(architecture, settings, packs, tmp_path):
    base = tiny.model(tmp_path / "base", architecture, **settings)
    task, warnings, examples = task_on(base, tmp_path)
    assert (task.batching.mode, task.shares) == ("packed" if packs else "padded", packs)
    assert not warnings
    expected = reference.loss(reference.base(base), tiny.tokenizer(), runs.HELD_OUT)
    assert mean_loss(task, examples) == pytest.approx(expected, abs=1e-5)


def test_an_examples_logits_do_not_change_with_its_neighbours_tokens(llama, tmp_path):
    task, _, examples = task_on(llama, tmp_path)
    (ids, trained), second = examples[0], examples[1]
    after_one, after_other = (
        task.module(MicroBatch.of([(first, trained), second], 0, CPU), logits=True)
        for first in (ids, ids[::-1])
    )
    own = int(second[1].sum())
    assert torch.equal(after_one[-own:], after_other[-own:])
    assert not torch.allclose(after_one[:-own], after_other[:-own])


def test_a_faint_leak_that_no_config_declares_is_found(llama, tmp_path):
    def leak(model):
        model.model.norm.register_forward_hook(lambda _, __, out: out + 1e-9 * out.cumsum(1))

    task, _, _ = task_on(llama, tmp_path, leak)
    assert task.batching.mode == "padded" and "would influence each other" in task.batching.reason


def test_prefixes_are_not_shared_where_neighbouring_tokens_mix(llama, tmp_path):
    def mix(layer, inputs, options):
        (hidden,), inside = inputs, options["position_ids"][..., None] > 0
        return (hidden + torch.where(inside, hidden.roll(1, 1), 0) / 100,), options

    def convolve(model):
        model.model.layers[-1].register_forward_pre_hook(mix, with_kwargs=True)

    task, warnings, _ = task_on(llama, tmp_path, convolve)
    assert task.batching.mode == "packed" and not task.shares
    assert ["shared prefix" in one for one in warnings] == [True]


def test_a_window_that_reaches_attention_only_as_a_mask_is_found(tmp_path):
    def forget_window(model):
        for layer in model.model.layers:
            layer.self_attn.sliding_window = None

    base = tiny.model(tmp_path / "base", "gemma2", sliding_window=40)
    task, _, _ = task_on(base, tmp_path, forget_window)
    assert task.batching.mode == "padded" and "sliding window" in task.batching.reason
    assert task.batcher.model.config._attn_implementation != attention.PACKED


def test_logits_made_in_an_unknown_way_are_left_to_the_model(tmp_path):
    """This one multiplies by the key that Granite divides by."""
    base = tiny.model(tmp_path / "base", "hyperclovax", logits_scaling=2.0)
    task, (warning,), examples = task_on(base, tmp_path)
    assert task.batching.mode == "packed" and "logits in a way of its own" in warning
    expected = reference.loss(reference.base(base), tiny.tokenizer(), runs.HELD_OUT)
    assert mean_loss(task, examples) == pytest.approx(expected, abs=1e-5)
