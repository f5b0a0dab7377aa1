"""Whatever shares its micro-batch, an example has the loss and gradient that it has alone."""

import sys
from itertools import pairwise

import pytest
import torch

from launcher.models.lengths import OwnLengths
from launcher.tasks.planned import planned_batching
from launcher.tasks.pooling import Pooled
from tests import tiny
from tests.families import catalog
from tests.matrix import slow_except
from tests.tasks import alone

_PACKED_TYPES = {"full_attention", "sliding_attention"}
_IN_CI = ["Phi-4-mini", "Qwen3-VL", "Llama 3.2 Vision", "Llama 4", "Qwen3.5", "DeepSeek-V4"]


def family(name, folder, **settings):
    built = catalog.build(name, folder, **settings)
    return alone.adapted(catalog.released(built, attn_implementation=None))


def batched(model):
    """The task and its warnings, once its losses and gradients have been found right."""
    parts = alone.rows()
    expected = alone.plain(model, parts)
    task, warnings = alone.verified(model)
    alone.assert_as_alone(task, parts, expected)
    return task, warnings


@pytest.mark.parametrize(
    "name", slow_except([(name,) for name in _IN_CI], [(name,) for name in catalog.FAMILIES])
)
def test_every_family_is_batched_and_right(name, tmp_path):
    model = family(name, tmp_path)
    task, warnings = batched(model)
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    assert task.batching.mode == ("packed" if kinds <= _PACKED_TYPES else "padded")
    assert not warnings and not task.batcher.masked
    assert planned_batching(family(name, tmp_path), "CAUSAL_LM") == task.batching


@pytest.mark.parametrize(("name", "mode"), [("Llama 3", "packed"), ("LFM2", "padded")])
def test_dynamic_rope_scales_each_example_by_its_own_length(name, mode, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    task, _ = batched(family(name, tmp_path, rope_parameters=rope, max_position_embeddings=40))
    assert task.batching.mode == mode


@pytest.mark.parametrize(
    ("name", "heads"),
    [("DeepSeek-V3.2", "index_n_heads"), ("Qwen4", "indexer_n_heads")],
)
def test_an_indexer_breaks_ties_as_it_does_alone(name, heads, tmp_path, monkeypatch):
    """With one head, half of all scores are zero."""
    batched(family(name, tmp_path, **{heads: 1}))
    monkeypatch.setattr(OwnLengths, "_enter_indexer", lambda *_: None)
    with pytest.raises(AssertionError):
        batched(family(name, tmp_path, **{heads: 1}))


def test_attention_with_a_mask_of_its_own_is_not_packed(tmp_path):
    """Doge's hides keys only in rows that are longer than the probe's."""
    base = tiny.model(tmp_path, "doge", keep_window_size=50)
    task, _ = batched(alone.adapted(catalog.released(base, attn_implementation=None)))
    assert task.batching.mode == "padded" and "attention_mask" in task.batching.reason


def test_bidirectional_attention_gets_a_mask(tmp_path):
    task, _ = batched(family("Gemma 3 text", tmp_path, use_bidirectional_attention=True))
    assert task.batching.mode == "padded" and task.batcher.masked


@pytest.mark.parametrize(
    "mix",
    [
        pytest.param(lambda hidden: hidden + hidden.roll(-2, 1) / 2, id="looks ahead"),
        pytest.param(lambda hidden: hidden + hidden.mean((0, 1)) * 1e-3, id="mixes rows"),
    ],
)
def test_where_padding_is_wrong_examples_go_alone(mix, tmp_path):
    model = family("LFM2", tmp_path)
    model.get_decoder().layers[-1].register_forward_hook(lambda _, __, hidden: mix(hidden))
    task, (warning,) = batched(model)
    assert task.batching.mode == "single" and "one example at a time" in warning


def test_experts_with_a_capacity_take_one_example_at_a_time(tmp_path):
    model = family("Mixtral", tmp_path)
    model.get_decoder().layers[0].mlp.expert_capacity = 4096
    task, (warning,) = batched(model)
    assert task.batching.mode == "single" and "drop tokens" in warning


def with_kernels(model, monkeypatch, recurrence=None, residue=None):
    """Stands in for the GPU kernels, which take boundaries: the plain code, example by example.

    `residue` is the share of the previous example's last output that the recurrence lets through.
    """
    source = sys.modules[type(model.get_decoder()).__module__]
    convolve = source.causal_conv1d_fn

    def convolution(hidden, *args, seq_idx=None, activation=None, **_):
        sizes = hidden.shape[2] if seq_idx is None else seq_idx[0].bincount().tolist()
        parts = hidden.split(sizes, 2)
        return torch.cat([convolve(part, *args, activation=activation) for part in parts], 2)

    monkeypatch.setattr(source, "causal_conv1d_fn", convolution)
    if recurrence is None:
        return
    rule = getattr(source, recurrence)

    def delta_rule(*qkv, g, beta, cu_seqlens=None, **_):
        outputs = []
        for start, end in pairwise([0, None] if cu_seqlens is None else cu_seqlens.tolist()):
            q, k, v, own_g, own_beta = (one[:, start:end] for one in (*qkv, g, beta))
            output, _ = rule(q, k, v, g=own_g, beta=own_beta, use_qk_l2norm_in_kernel=True)
            if outputs and residue is not None:
                output = output + residue * outputs[-1][:, -1:]
            outputs.append(output)
        return torch.cat(outputs, 1), None

    monkeypatch.setattr(source, recurrence, delta_rule)


@pytest.mark.parametrize(
    ("name", "recurrence", "residue", "mode"),
    [
        ("LFM2", None, None, "packed"),
        ("Qwen3.5", "torch_chunk_gated_delta_rule", None, "packed"),
        ("Qwen3.5", "torch_chunk_gated_delta_rule", 0.0, "packed"),  # NaN times zero is NaN.
        ("Qwen3.5", "torch_chunk_gated_delta_rule", 1e-6, "padded"),
        ("Qwen3.5", None, None, "padded"),  # Only one of its two kernels is installed.
        ("Kimi Linear", "chunk_kimi_delta_attention", None, "padded"),  # It drops the boundaries.
    ],
)
def test_hybrids_are_packed_where_kernels_take_boundaries(
    name, recurrence, residue, mode, tmp_path, monkeypatch
):
    model, parts = family(name, tmp_path), alone.rows()
    expected = alone.plain(model, parts)
    with_kernels(model, monkeypatch, recurrence, residue)
    task, warnings = alone.verified(model)
    assert (task.batching.mode, task.shares, warnings) == (mode, False, [])
    alone.assert_as_alone(task, parts, expected)


def test_a_hybrid_embeds_each_text_as_it_does_alone(tmp_path):
    model, parts = alone.adapted(family("LFM2", tmp_path).unload().model), alone.rows()
    last = [model(input_ids=torch.tensor(part.ids)[None])[0][0, -1] for part in parts]
    pooled = Pooled(model, "last", torch.float32, alone.CPU)
    assert pooled.choose_batching(pooled).mode == "padded"
    torch.testing.assert_close(pooled(pooled.batch(parts)), torch.stack(last))
