"""Tiled MLPs and offloaded inputs change no result, and hold as little as they promise."""

import weakref

import numpy as np
import pytest
import torch
from torch import nn

from launcher.config.engine_request import EngineRequest
from launcher.models import dropout, offloading
from launcher.models.kernels.table import fuse
from launcher.models.tiled import tile_mlps
from launcher.runs.plan import Strategy
from launcher.sizing import chunks
from launcher.tasks.causal import CausalLoss, MicroBatch, all_labelled
from launcher.training.activations import decoder_layers, limit_activations
from tests.checks.test_activations import loaded, setting
from tests.families import catalog

CPU = torch.device("cpu")
SLOW = pytest.mark.slow
ROWS = [all_labelled(np.random.RandomState(n).randint(99, size=n)) for n in (41, 22)]
"""63 tokens: three tiles of 16 and one of 15."""


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(chunks, "TILE", 16)
    monkeypatch.setattr(chunks, "HOST_PAGE", 1000)


def task_of(folder, mode="packed", sections=None, **measures):
    adapted, dtype = loaded(*setting(folder, **sections or {}))
    torch.manual_seed(1)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.05)
    base = adapted.get_base_model()
    for layer in decoder_layers(base):
        fuse(layer)
    measures = {"activation_checkpointing": False} | measures
    choice = Strategy(engine=EngineRequest(kind="ddp"), token_budget=99, reason="", **measures)
    limit_activations(base, choice, CPU, pytest.fail)
    task = CausalLoss(adapted, dtype)
    task.batcher.use(mode)
    return task, decoder_layers(base)


def losses_and_gradients(task):
    torch.manual_seed(2)
    dropout.begin(2)
    losses = task(MicroBatch.of(ROWS, 0, CPU))
    losses.sum().backward()
    return losses, {name: p.grad for name, p in task.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    ("family", "mode", "sections"),
    [
        ("Llama 3", "packed", {"adapter": {"lora_dropout": 0.3}}),
        ("gpt-oss", "packed", {"adapter": {"experts": True}}),
        pytest.param("Qwen3-MoE", "packed", {"adapter": {"experts": True}}, marks=SLOW),
        pytest.param("Gemma 2", "packed", {"adapter": {"use_dora": True}}, marks=SLOW),
        pytest.param("Qwen3.5", "padded", {"adapter": {"lora_dropout": 0.3}}, marks=SLOW),
        pytest.param("DeepSeek-V3", "packed", {"adapter": {"lora_dropout": 0.3}}, marks=SLOW),
        pytest.param("Granite 4 H", "padded", {}, marks=SLOW),
        pytest.param("Llama 3", "packed", {"model": {"quantize": "nf4"}}, marks=SLOW),
    ],
)
def test_losses_and_gradients_are_those_of_whole_rows(
    tmp_path, family, mode, sections, checkpointed
):
    folder = catalog.build(family, tmp_path)
    measures = {"activation_checkpointing": checkpointed, "offloaded_layers": 2 * checkpointed}
    tiled, _ = task_of(folder, mode, sections, tiled_mlp=True, **measures)
    plain, _ = task_of(folder, mode, sections)
    found, expected = losses_and_gradients(tiled), losses_and_gradients(plain)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_in_a_checkpointed_layer_each_tile_is_computed_twice_like_the_rest(llama):
    task, layers = task_of(llama, tiled_mlp=True, activation_checkpointing=True)
    losses_and_gradients(task)  # The trial is in the first pass.
    sizes = []
    layers[0].mlp.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[1]))
    losses_and_gradients(task)
    assert sizes == [16, 16, 16, 15, 15, 16, 16, 16]


class Shifting(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden + hidden.roll(1, 1))


class WithCapacity(nn.Linear):
    def forward(self, hidden):
        chosen = nn.functional.one_hot(hidden.argmax(-1), 8)
        return super().forward(hidden) * ((chosen.cumsum(1) * chosen).sum(-1, keepdim=True) < 16)


@pytest.mark.parametrize("kind", [Shifting, WithCapacity])
def test_an_mlp_in_which_tokens_meet_stays_whole_with_a_warning(kind):
    layer, warnings = nn.ModuleDict({"mlp": kind(8, 8)}), []
    hidden = torch.randn(1, 200, 8)
    expected = layer.mlp(hidden)
    assert tile_mlps([layer], warnings.append)
    assert torch.equal(layer.mlp(hidden), expected)
    assert torch.equal(layer.mlp(hidden), expected)
    assert [kind.__name__ in warning for warning in warnings] == [True]


def test_offloaded_inputs_leave_the_device_and_their_pages_are_used_again(llama, monkeypatch):
    pages, page = [], offloading.host_page
    monkeypatch.setattr(offloading, "host_page", lambda on: pages.append(on) or page(on))

    def stays(**measures):
        task, layers = task_of(llama, activation_checkpointing=True, **measures)
        inputs = []
        layers[1].register_forward_pre_hook(
            lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
        )
        # As in training, the earlier losses still have their graph.
        both = losses_and_gradients(task)[0], task(MicroBatch.of(ROWS, 0, CPU))
        assert all(losses.grad_fn for losses in both)
        return inputs[-1]() is not None

    assert stays()
    assert not stays(offloaded_layers=2, tiled_mlp=True)
    assert len(pages) == 2 * -(-63 * 32 * 4 // 1000)
