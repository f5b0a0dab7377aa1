"""`auto` keeps an update that the base's dtype would round away."""

import json
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
from peft import LoraConfig
from peft.tuners.lora import Linear
from safetensors.torch import load_file

from launcher.errors import InputError, RunError
from launcher.merging import stage, writing
from launcher.merging.report import REPORT_FILE, read_complete
from tests.merging import cases


@pytest.fixture(scope="module")
def base(bases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bfloat16")
    cases.load(bases("llama"), dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def faint(base, tmp_path_factory):
    """An adapter whose update is 0.1% of the weights, and that update by key."""
    torch.manual_seed(0)
    model = peft.get_peft_model(cases.load(base), LoraConfig(r=8, target_modules=["up_proj"]))
    updates = {}
    for name, layer in model.get_base_model().named_modules():
        if isinstance(layer, Linear):
            factor = layer.lora_B["default"].weight.data.normal_()
            factor *= 1e-3 * layer.weight.norm() / layer.get_delta_weight("default").norm().detach()
            updates[f"{name}.weight"] = layer.get_delta_weight("default").detach()
    model.save_pretrained(folder := tmp_path_factory.mktemp("faint"))
    return folder, updates


@pytest.fixture
def writes(monkeypatch):
    """The dtypes of each pass over the weights."""
    passes, write = [], writing.write

    def counted(merged, *arguments):
        passes.append({spec.dtype for spec in merged.layout.values()})
        return write(merged, *arguments)

    monkeypatch.setattr(writing, "write", counted)
    return passes


def assert_keeps_the_update(output, base, adapter):
    merged, reference = cases.load(output, dtype="auto"), cases.in_plain_peft(base, adapter)
    assert merged.dtype == torch.float32
    assert cases.difference(merged, reference) < cases.difference(merged, cases.load(base)) / 100


def test_auto_writes_float32_once_and_says_why(base, faint, writes, tmp_path):
    job = cases.job(faint[0], tmp_path / "merged")
    report, _ = stage.merge(job)

    assert writes == [{torch.float32}]
    assert_keeps_the_update(job.output, base, faint[0])
    assert (report.dtype, report.survival.kept, report.warnings) == ("float32", 1, [])
    widened = json.loads((job.output / REPORT_FILE).read_text())["widened"]
    assert (widened["base_dtype"], widened["sampled"]) == ("bfloat16", True)
    assert 0.3 < widened["survival"]["kept"] < 0.7
    for text in (stage.summary(job, report, False), (job.output / "README.md").read_text()):
        assert "Stored in float32, as the base's bfloat16 would keep about" in text
    assert stage.merge(cases.job(faint[0], job.output))[1]


@pytest.mark.parametrize("format", ["safetensors", "bin"])
def test_what_the_sample_misses_is_written_again(
    base, faint, writes, format, tmp_path, monkeypatch
):
    monkeypatch.setattr(writing, "SAMPLED_TENSORS", 0)
    report = cases.merge(faint[0], tmp_path / "merged", format=format, max_shard_size="40K")
    assert writes == [{torch.bfloat16}, {torch.float32}]
    assert not report.widened.sampled
    assert_keeps_the_update(tmp_path / "merged", base, faint[0])
    (index,) = (tmp_path / "merged").glob("*.index.json")
    shards = {name for name in report.files if name.endswith(format)}
    assert shards == set(json.loads(index.read_text())["weight_map"].values())


@pytest.mark.parametrize(("weight", "measured"), [(1.0, 1), (3.0, 2), (30.0, 1)])
def test_only_a_close_call_looks_at_every_changed_tensor(
    faint, weight, measured, tmp_path, monkeypatch
):
    samples, sample = [], writing.sample
    monkeypatch.setattr(writing, "SAMPLED_TENSORS", 1)
    monkeypatch.setattr(writing, "sample", lambda m: samples.append(sample(m)) or samples[0])
    cases.merge(faint[0], tmp_path / "merged", weights=[weight])
    assert len(samples[0]) == measured


@pytest.mark.parametrize(
    "config",
    [LoraConfig(use_dora=True), peft.VeraConfig(r=4, target_modules=["q_proj"])],
    ids=["by layers", "whole"],
)
@pytest.mark.parametrize(("size", "dtype"), [(1e-4, torch.float32), (0.3, torch.bfloat16)])
def test_every_way_of_merging_decides_before_it_writes(base, config, size, dtype, writes, tmp_path):
    cases.make_adapter(base, tmp_path / "adapter", config, size=size)
    report = cases.merge(tmp_path / "adapter", tmp_path / "merged")
    assert writes == [{dtype}]
    assert cases.load(tmp_path / "merged", dtype="auto").dtype == dtype
    assert not report.survival.is_poor


def test_a_config_that_would_load_float32_files_in_16_bits_is_corrected(bases, lora, tmp_path):
    base = shutil.copytree(bases("llama"), tmp_path / "base")
    cases.edit(base / "config.json", dtype="bfloat16")
    cases.merge(lora, tmp_path / "merged", base=base)
    assert_keeps_the_update(tmp_path / "merged", base, lora)


def test_a_disk_with_room_only_for_the_bases_dtype_is_refused(base, faint, tmp_path, monkeypatch):
    free = int(1.5 * (base / "model.safetensors").stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    with pytest.raises(RunError, match=r"no room.*it needs.*is float32, as the base's bfloat16"):
        cases.merge(faint[0], tmp_path / "merged")
    assert not list(tmp_path.glob("*/"))


def test_a_dtype_that_was_asked_for_is_kept_with_advice_that_helps(base, faint, tmp_path):
    adapter, updates = faint
    report = cases.merge(adapter, tmp_path / "merged", dtype="bfloat16")

    before, after = (load_file(one / "model.safetensors") for one in (base, tmp_path / "merged"))
    kept = []
    for key, update in updates.items():
        assert after[key].equal((before[key].float() + update).bfloat16())
        kept.append(
            ((after[key].float() - before[key].float()) * update).sum() / update.square().sum()
        )
    assert report.changed == sum(not after[key].equal(before[key]) for key in before) == 2
    assert report.survival.kept == pytest.approx(float(sum(kept)) / 2, abs=1e-3)
    assert 0.3 < report.survival.kept < 0.7
    assert "--dtype float32" in report.warnings[0]
    as_stored = report.logits.difference_as_stored
    assert as_stored > 100 * report.logits.difference
    assert f"logits within {as_stored:.1e} of plain PEFT's as stored" in " ".join(report.summary())
    assert stage.merge(cases.job(adapter, tmp_path / "merged", dtype="bfloat16"))[1]
    for dtype in ("float32", "float16"):
        report = cases.merge(adapter, tmp_path / dtype, dtype=dtype)
        assert report.survival.kept > 0.98
        assert not report.warnings
        assert cases.load(tmp_path / dtype, dtype="auto").dtype == getattr(torch, dtype)


def test_an_earlier_releases_merge_that_lost_the_update_is_not_done(base, faint, tmp_path):
    job = cases.job(faint[0], tmp_path / "merged")
    cases.merge(faint[0], job.output, dtype="bfloat16")
    cases.as_of_an_earlier_release(job)
    assert read_complete(job.output).survival.is_poor

    with pytest.raises(InputError, match=r"bfloat16 merge that kept only \d+%.*--replace"):
        stage.merge(job)
    cases.merge(faint[0], job.output, replace=True)
    assert_keeps_the_update(job.output, base, faint[0])


def test_a_streamed_lora_equals_pefts_merge_to_the_last_bit_or_so(bases, tmp_path):
    config = LoraConfig(r=3, lora_alpha=7, target_modules="all-linear")
    expected = cases.make_adapter(bases("llama"), tmp_path / "adapter", config).merge_and_unload()
    cases.merge(tmp_path / "adapter", tmp_path / "merged")
    found = load_file(tmp_path / "merged" / "model.safetensors")
    for key, value in expected.state_dict().items():
        assert (found[key] - value).abs().max() <= 2**-22 * value.abs().max()
