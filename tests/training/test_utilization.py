"""Tokens per second and MFU. The FLOPs are compared with torch's own count of plain PEFT."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.cluster.peaks import peak_flops
from launcher.compat.patching import replaced
from launcher.data.cache import Prepared
from launcher.distributed.control import Control
from launcher.models.flops import model_flops
from launcher.models.full import Full
from launcher.report.page import render
from launcher.runs.folder import Setup
from launcher.runs.metrics import read
from launcher.runs.records import StageRecord, Submission
from launcher.sizing.flops import ModelFlops
from launcher.stages import worker
from launcher.training.utilization import FlopMeter
from tests.ranks import on_gpu, on_ranks
from tests.runs.recorded import command, recorded
from tests.training import runs

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 100,
}
MIXTURE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


@pytest.mark.parametrize(
    ("kind", "settings", "lora"),
    [
        ("llama", {"tie_word_embeddings": True}, {"target_modules": "all-linear"}),
        ("llama", {}, {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
        ("llama", {}, None),
        ("qwen3_moe", MIXTURE, {"target_modules": ["q_proj"]}),
    ],
)
def test_the_flops_are_those_that_torch_counts(kind, settings, lora):
    config = AutoConfig.for_model(kind, **SIZES, **settings)
    base = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    model = get_peft_model(base, LoraConfig(r=4, **lora)) if lora else Full(base, "CAUSAL_LM", ())
    with FlopCounterMode(display=False) as counter:
        embedded = torch.randn(1, 20, 32, requires_grad=True)
        base(inputs_embeds=embedded, logits_to_keep=7).logits.sum().backward()
    hidden_pairs = 20 * 19 / 2  # Eager attention computes them too.
    flops = model_flops(model)
    expected = counter.get_total_flops() - 2 * hidden_pairs * 3 * 2 * 4 * (16 + 16)
    assert flops.of([(20, 20)], 7) == pytest.approx(expected, rel=2e-3)
    assert flops.mixture == (kind == "qwen3_moe")


def test_layers_may_differ_in_their_heads():
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(
            AutoConfig.for_model("gemma4_text", num_hidden_layers=6)
        )
    per_pair = model_flops(Full(base, "CAUSAL_LM", ())).per_pair
    assert per_pair == {512: 5 * 12 * 8 * 256, None: 12 * 8 * 512}


def test_attention_counts_the_pairs_that_its_window_and_a_shared_prefix_leave():
    flops = ModelFlops(0, 0, {3: 1}, causal=True, mixture=False)
    assert flops.of([(5, 5)], 0) == 1 + 2 + 3 + 3 + 3
    assert flops.of([(4, 5), (2, 2)], 0) == (2 + 3 + 3 + 3) + (1 + 2)
    assert ModelFlops(0, 0, {None: 2}, causal=False, mixture=False).of([(5, 5)], 0) == 50


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989.4),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GH200 120GB", 989.4),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("a100_80gb", 312),
        ("Tesla V100-PCIE-32GB", 112),
        ("NVIDIA L40S", 362),
        ("NVIDIA RTX A6000", 154.8),
        ("AMD Instinct MI250X/MI250", 191.5),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", None),
        ("a100_3g.20gb", None),
        ("GRID A100-10C", None),
        ("NVIDIA A10G", None),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_a_gpu_has_its_dense_peak_or_none(name, teraflops):
    assert peak_flops(name, True) == (teraflops and teraflops * 1e12)


def submitted(run):
    run.write("train", StageRecord(state="stopped"))
    run.write("submission", Submission(stages=["train"]))
    return run


def _metered(world, run, peaks):
    """A label costs one teraFLOP, and all else is free."""
    flops = ModelFlops(0, 1e12, {}, causal=True, mixture=False)
    with replaced(FlopMeter, "of", lambda _, task, *__: FlopMeter(flops, peaks[world.rank], task)):
        worker.train(run, world, Control())


@pytest.mark.ranks
@pytest.mark.parametrize(
    "peaks", [(1e15, 3e15), pytest.param((1e15, None), marks=pytest.mark.slow)]
)
def test_mfu_is_the_work_of_all_ranks_over_the_peak_of_all(tmp_path, llama, peaks):
    run = runs.new_run(tmp_path, llama, train={"steps": 3, "eval_steps": 1})
    on_ranks(2, _metered, run, peaks)
    steps = [line for line in read(run.metrics) if "loss" in line]
    assert all(one["tokens_per_second"] == one["tokens"] / one["seconds"] for one in steps)
    if None in peaks:
        assert not any("mfu" in line for line in steps)
        return
    labels = Prepared(run.plan().data.cache).train.label_counts
    # The last step leaves a rank idle, which runs a filler with one label. So may the others.
    for line, expected in zip(steps, (labels[:6], labels[6:12], labels[12:]), strict=True):
        assert 0 <= round(line["mfu"] * line["seconds"] * 4000) - expected.sum() <= 1


@pytest.mark.gpu
@pytest.mark.ranks
def test_a_run_on_a_gpu_reports_mfu(tmp_path, llama):
    run = runs.new_run(tmp_path, llama, train={"steps": 2, "warmup_steps": 0})
    runs.train(run, gpus=True)
    known = peak_flops(on_gpu(torch.cuda.get_device_name), False)
    assert f"kernels: {', '.join(run.read('setup', Setup).kernels)}" in render(submitted(run))[0]
    assert [0 < mfu < 1 for mfu in runs.column(run, "mfu")] == [True, True] * bool(known)


def test_status_and_report_weigh_each_step_by_its_time(tmp_path, capsys):
    run = recorded(tmp_path / "run")
    command("status", run.path, "--json")
    assert '"mfu": null' in capsys.readouterr().out
    assert "MFU" not in render(run)[0]
    run.metrics.write_text(
        '{"step": 1, "loss": 1.0, "tokens": 600, "seconds": 3.0, "mfu": 0.1}\n'
        '{"step": 2, "loss": 1.0, "tokens": 600, "seconds": 1.0, "mfu": 0.3}\n'
    )
    command("status", run.path)
    said, page = capsys.readouterr().out, render(run)[0]
    assert "300 tokens/s" in said and "15.0% of the peak" in said
    assert "<dd>300</dd>" in page and "<dd>15.0% " in page and "peak FLOPs (MFU)" in page
