"""The counted activations, against what torch's allocator hands out in a real pass."""

from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from launcher.artifacts.pinned import PinnedModel
from launcher.checks import size as sizes
from launcher.checks.skeleton import adapted_skeleton
from launcher.config.schema import Config
from launcher.engines.engine import blocks
from launcher.models import loading
from launcher.models.hollow import HollowRun
from launcher.models.kernels.table import fuse
from launcher.runs.batching import Batching
from launcher.runs.plan import Topology
from launcher.runs.size import ModelSize
from launcher.sizing import activations
from launcher.sizing.activations import Savings
from launcher.tasks.causal import CausalLoss, MicroBatch, all_labelled
from tests.families import catalog

CPU = torch.device("cpu")
LENGTH = 128
LAYERS = 6
SLOW = pytest.mark.slow


def setting(folder, **sections):
    least = {"output": "run", "data": {"train": "rows"}, "adapter": {"r": 4}}
    settings = {name: least.get(name, {}) | values for name, values in sections.items()}
    settings["model"] = {"name": str(folder)} | sections.get("model", {})
    model = PinnedModel(name=str(folder), revision=None, path=folder, fingerprint="")
    return Config.model_validate(least | settings), model


def counted(config, model, mode="packed", gpus=False, longest=LENGTH):
    adapted, size = adapted_skeleton(config, model, None, [])
    plan = SimpleNamespace(model=model, size=size, longest=longest, batching=Batching(mode=mode))
    return sizes.counted(config, plan, Topology(nodes=1, ranks_per_node=1, gpus=gpus), adapted)


def loaded(config, model):
    adapted, weights = loading.load(config, model, None, [], CPU)
    for parameter in adapted.parameters():
        weights.place(parameter, CPU)
    return adapted.train(), weights.dtype


def real_peak(config, model, mode, examples, length, checkpointed):
    adapted, dtype = loaded(config, model)
    for layer in blocks(adapted):
        fuse(layer, config.engine.kernel_names)
    if checkpointed:
        adapted.get_base_model().activation_checkpointing_enable()
    loss = CausalLoss(adapted, dtype)
    loss.batcher.use(mode)
    rows = [
        all_labelled(ids) for ids in np.random.RandomState(0).randint(99, size=(examples, length))
    ]
    batch = MicroBatch.of(rows, 0, CPU)
    loss(batch).sum().backward()  # The gradients exist from now on, and are no activations.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        loss(batch).sum().backward()
    events = [one for one in profiled.profiler.kineto_results.events() if one.name() == "[memory]"]
    return max(accumulate(one.nbytes() for one in sorted(events, key=lambda one: one.start_ns())))


@pytest.mark.parametrize(
    ("family", "mode", "sections", "checkpointed"),
    [
        ("Llama 3", "packed", {}, False),
        ("Gemma 2", "packed", {}, False),
        ("Qwen3-MoE", "packed", {"adapter": {"experts": True}}, False),
        ("Qwen3.5", "padded", {}, False),
        pytest.param("Gemma 2", "packed", {}, True, marks=SLOW),
        pytest.param("Llama 3", "packed", {"adapter": {"lora_dropout": 0.1}}, False, marks=SLOW),
        pytest.param("Llama 3", "packed", {"adapter": {"use_dora": True}}, False, marks=SLOW),
        pytest.param("Llama 3", "packed", {"model": {"dtype": "bfloat16"}}, False, marks=SLOW),
        pytest.param("Llama 3", "packed", {"model": {"quantize": "nf4"}}, False, marks=SLOW),
        pytest.param("Llama 3", "packed", {"engine": {"kernels": "none"}}, False, marks=SLOW),
        pytest.param("gpt-oss", "packed", {}, False, marks=SLOW),
        pytest.param("Granite 4 H", "padded", {}, False, marks=SLOW),
        pytest.param("DeepSeek-V3", "packed", {}, False, marks=SLOW),
    ],
)
def test_the_count_holds_for_a_micro_batch_and_layers_that_it_never_ran(
    tmp_path, family, mode, sections, checkpointed
):
    types = catalog.FAMILIES[family].text.get("layer_types")
    folder = catalog.build(
        family, tmp_path, num_hidden_layers=LAYERS, **({"layer_types": types * 3} if types else {})
    )
    config, model = setting(folder, **sections)
    size = counted(config, model, mode)
    assert size.activations, size.not_counted
    examples, length, value = 5, 192, size.activations.value_bytes
    savings = Savings(LAYERS * checkpointed)
    estimate = activations.peak(config, size, value, examples * length, length, savings)
    real = real_peak(config, model, mode, examples, length, checkpointed)
    assert estimate == pytest.approx(real, rel=0.1)


def test_a_gpu_with_flash_attention_keeps_no_masks_for_a_window(tmp_path):
    folder = catalog.build("Ministral 8B", tmp_path)

    def per_pair(gpu_type):
        config, model = setting(folder, slurm={"gpus_per_node": 1, "gpu_type": gpu_type})
        return counted(config, model, gpus=True).activations.kinds[0].kept.per_pair

    assert per_pair("h100") == 0
    assert per_pair("v100") == pytest.approx(2, rel=0.1)


def test_only_what_bitsandbytes_quantizes_is_counted_as_quantized(tmp_path):
    import bitsandbytes

    config, model = setting(catalog.build("Qwen3-Next", tmp_path), model={"quantize": "nf4"})
    plain = catalog.released(tmp_path, quantization_config=nf4(), device_map={"": "cpu"})
    linears = [one for one in plain.modules() if isinstance(one, bitsandbytes.nn.Linear4bit)]
    expected = sum(one.in_features * one.out_features for one in linears)
    assert counted(config, model, "padded").quantizable == expected > 0


def nf4():
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")


def test_a_model_that_cannot_be_counted_says_why_and_gets_the_formula(llama, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    monkeypatch.setattr(LlamaDecoderLayer, "forward", lambda *_, **__: {}["planted"])
    config, model = setting(llama)
    size = counted(config, model)
    assert (size.activations, size.not_counted) == (None, "KeyError: 'planted'")
    assert (
        activations.peak(config, size, 4, 100, 100, Savings()) > 100 * size.layers * size.hidden * 4
    )


def test_a_dry_run_allocates_nothing_but_computes_what_follows_from_tokens():
    run = HollowRun()
    weight = run.hollow((2**16, 2**16), torch.float32)
    with run.running():
        positions = torch.arange(4).cumsum(0).tolist()
        kept = (weight @ weight).relu()
        live = run.live
        del kept
    assert positions == [0, 1, 3, 6]
    assert (live, run.take_peak(), run.live) == (2**34, 2**35, 0)


def test_a_plan_that_was_stored_without_counts_is_estimated_by_the_formula(llama):
    stored = {"parameters": 10**6, "trainable": 10**3, "largest_layer": 10**5, "layers": 8}
    size = ModelSize.model_validate(stored | {"hidden": 64, "vocabulary": 500})
    config, _ = setting(llama)
    one, two = (activations.peak(config, size, 4, tokens, 100, Savings()) for tokens in (100, 200))
    assert two == 2 * one > 0
