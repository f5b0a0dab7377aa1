"""QLoRA against plain PEFT."""

import gc
import math
from itertools import product
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor
from transformers import BitsAndBytesConfig
from transformers.quantizers.base import get_keys_to_not_convert

from launcher.compat.bitsandbytes import import_offline
from launcher.distributed.control import Control
from launcher.engines.engine import blocks
from launcher.models import dropout
from launcher.models.kernels import lora as lora_kernel
from launcher.models.kernels.table import fuse
from launcher.stages import worker
from tests import reference, tiny
from tests.engines.counting import built
from tests.families import catalog, quantized
from tests.matrix import slow_except
from tests.ranks import gpu_ranks, on_ranks
from tests.training import runs

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "num_key_value_heads": 4}
NF4 = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
)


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

    model = reference.base(base, quantization_config=NF4, device_map="cpu")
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


def _gradient_and_kept_sizes(model):
    sizes, ids = [], torch.arange(3, 24)[None]

    def keep(tensor):
        sizes.append(tensor.numel() * tensor.is_floating_point())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = model(input_ids=ids, labels=ids).loss
    grads = torch.autograd.grad(loss, [one for one in model.parameters() if one.requires_grad])
    return torch.cat([one.flatten() for one in grads]), sizes


@pytest.mark.parametrize(("kind", "p"), [("nf4", 0.2), ("fp4", 0.0)])
def test_fused_qlora_gives_pefts_gradients_and_keeps_no_unpacked_weight(kind, p, tmp_path):
    import_offline()
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind)
    base = reference.base(_base(tmp_path, True), quantization_config=settings, device_map="cpu")
    lora = peft.LoraConfig(lora_dropout=p, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, lora).train()
    dropout.install(model)
    expected, of_peft = _gradient_and_kept_sizes(model)
    for layer in blocks(model):
        fuse(layer)
    found, sizes = _gradient_and_kept_sizes(model)
    assert (found - expected).norm() <= 1e-5 * expected.norm()
    wide, weight = 21 * 128, 64 * 128
    assert (sizes.count(wide), of_peft.count(wide), sizes.count(weight)) == (2 * 2, 2 * 4, 0)


def _linears_fused_at_once(world, run):
    """In the steps, since admission takes its own backward passes before."""
    loop = built(world, run)
    loop.start(run.path / "start", None)
    with mock.patch.object(lora_kernel, "Backward", wraps=lora_kernel.Backward) as backward:
        loop.run(loop.checkpoints.resume(False, False))
    return {len(call.args[0].ranks) for call in backward.call_args_list}


@pytest.mark.gpu
@pytest.mark.ranks
@pytest.mark.parametrize(
    ("engine", "dtype"),
    slow_except([("fsdp", "bfloat16")], product(["ddp", "fsdp"], ["bfloat16", "float16"])),
)
def test_on_a_gpu_fused_qlora_with_dropout_follows_peft_on_a_cpu(engine, dtype, tmp_path, capfd):
    base, sections = _base(tmp_path / "base", bias=True), {"adapter": {"lora_dropout": 0.3}}
    sections |= {"train": {"steps": 3}, "model": {"quantize": "nf4", "dtype": dtype}}
    plain = runs.new_run(tmp_path / "plain", base, engine={"kernels": "none"}, **sections)
    assert runs.train(plain)
    run = runs.new_run(tmp_path / "fused", base, **sections)
    runs.use(run, engine, checkpointing=engine == "fsdp")
    for at_once in on_ranks(gpu_ranks(), _linears_fused_at_once, run, gpus=True):
        assert at_once == {1, 2, 3}
    assert "turned off" not in "".join(capfd.readouterr())
    step = torch.finfo(getattr(torch, dtype)).eps
    assert runs.column(run, "loss") == pytest.approx(runs.column(plain, "loss"), rel=step)
    norms = runs.column(plain, "grad_norm")
    assert runs.column(run, "grad_norm") == pytest.approx(norms, rel=4 * step)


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


@pytest.mark.parametrize(
    ("family", "spared"),
    [
        (catalog.Family("mamba", {"state_size": 16}), ["dt_proj"]),
        (catalog.FAMILIES["Gemma 3n text"], ["prediction_coefs", "correction_coefs"]),
    ],
    ids=["Mamba", "Gemma 3n"],
)
def test_layers_whose_weights_the_model_reads_stay_plain(family, spared, tmp_path, monkeypatch):
    monkeypatch.setitem(catalog.FAMILIES, "tried", family)
    base = catalog.build("tried", tmp_path / "base")
    run = runs.new_run(tmp_path, base, model={"quantize": "nf4"}, train={"steps": 2})
    assert runs.train(run)
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=[*spared, *get_keys_to_not_convert(reference.base(base))],
    )
    model = reference.base(base, quantization_config=settings, device_map="cpu").train()
    loss = model(**reference.padded(tiny.tokenizer(), runs.ROWS[:6]), use_cache=False).loss
    assert runs.column(run, "loss")[0] == pytest.approx(loss.item(), rel=1e-5)


def _bytes_held(world, run):
    """Of the packed weights: the most that were whole at once, what stayed, and all of them."""
    from launcher.engines import fsdp

    shard, whole, kept = fsdp.fully_shard, [], []

    def packed(module):
        return [one for one in module.parameters() if one.dtype == torch.uint8]

    def watch(unit, **options):
        if not kept:
            kept.extend(one for one in gc.get_objects() if type(one) is peft.PeftModelForCausalLM)
        plain = (one for one in packed(kept[-1]) if not isinstance(one, DTensor))
        whole.append(sum(one.untyped_storage().nbytes() for one in plain))
        return shard(unit, **options)

    fsdp.fully_shard = watch
    assert worker.train(run, world, Control())
    weights = packed(kept[-1])
    return max(whole), sum(one.to_local().nbytes for one in weights), sum(map(torch.numel, weights))


@pytest.mark.ranks
def test_two_ranks_each_hold_half_of_an_nf4_base_and_train_as_one(tmp_path):
    base = _base(tmp_path / "base", bias=True)
    sections = {"model": {"quantize": "nf4"}, "train": {"steps": 3}}
    alone, run = (runs.new_run(tmp_path / name, base, **sections) for name in ("one", "two"))
    assert runs.train(alone)
    runs.use(run, "fsdp")
    for at_once, held, total in on_ranks(2, _bytes_held, run):
        assert held == total / 2
        assert at_once == pytest.approx(total / 2, abs=100)  # One of the two layers.
    runs.assert_same_run(run, alone)


_SHARDED = [
    ("stored", "fsdp", {}),
    ("nf4", "fsdp-offload", {}),
    ("nf4", "fsdp-gathered", {"use_dora": True}),
]


@pytest.mark.ranks
@pytest.mark.parametrize(("kind", "engine", "adapter"), slow_except(_SHARDED[:1], _SHARDED))
def test_qlora_that_one_process_began_resumes_under_fsdp(kind, engine, adapter, tmp_path):
    release, twin = quantized.bitsandbytes("Qwen2.5", tmp_path)
    base, model = (release, {}) if kind == "stored" else (twin, {"quantize": kind})
    run = runs.new_run(tmp_path, base, model=model, adapter=adapter, train={"steps": 4})
    assert not runs.train(run, stop_after_lines=2)
    assert runs.train(run, engine, 2, checkpointing=True)
    options = {"device_map": "cpu", "quantization_config": NF4}
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", **adapter)
    runs.assert_matches_reference(run, runs.by_reference(run, lora, **options))


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [("Qwen3-VL-MoE", "float32", 1e-5), ("Qwen3.5", "bfloat16", None)],
)
def test_other_kinds_of_model_train_in_nf4_under_fsdp(family, dtype, tolerance, tmp_path):
    base = catalog.build(family, tmp_path / "base")
    sections = {"model": {"quantize": "nf4", "dtype": dtype}, "train": {"steps": 3}}
    sections["adapter"] = {"experts": True} if catalog.FAMILIES[family].experts else {}
    alone, run = (runs.new_run(tmp_path / name, base, **sections) for name in ("one", "two"))
    assert runs.train(alone) and runs.train(run, "fsdp", 2)
    step = torch.finfo(torch.bfloat16).eps
    assert runs.column(run, "loss") == pytest.approx(runs.column(alone, "loss"), rel=step)
    if tolerance:
        runs.assert_same_run(run, alone, tolerance)
