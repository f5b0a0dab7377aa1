"""With a transformers whose private API has changed, the results stay, and a note says so."""

import sys
from types import ModuleType

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoConfig, LlamaForCausalLM, core_model_loading, dynamic_module_utils

from launcher import events
from launcher.compat import transformers as compat
from tests import tiny
from tests.families import quantized
from tests.merging import cases
from tests.models.test_dequantizing import placed


def hide(monkeypatch, *names):
    """Whoever imports the loader from now on misses these. transformers itself keeps them."""
    module = ModuleType(core_model_loading.__name__)
    vars(module).update({k: v for k, v in vars(core_model_loading).items() if k not in names})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(sys.modules["transformers"], "core_model_loading", module)
    return module


def reader_is_gone(monkeypatch):
    hide(monkeypatch, "_materialize_copy")


def converter_is_gone(monkeypatch):
    hide(monkeypatch, "WeightConverter")


def reader_is_unused(monkeypatch):
    hide(monkeypatch)


def converter_is_unused(monkeypatch):
    hide(monkeypatch).WeightConverter = type("Unused", (core_model_loading.WeightConverter,), {})
    # The reader is still looked up where it is used.
    monkeypatch.setattr(sys.modules["transformers"], "core_model_loading", core_model_loading)


def reader_has_another_argument(monkeypatch):
    def spawn(pool, tensor, device=None, dtype=None, **_):
        return lambda: core_model_loading._materialize_copy(tensor, device, dtype, pinned=False)

    def read(tensor, device, dtype, pinned):
        return tensor[...].to(device, dtype)

    monkeypatch.setattr(core_model_loading, "spawn_materialize", spawn)
    monkeypatch.setattr(core_model_loading, "_materialize_copy", read)


def experts_are_copied(monkeypatch):
    original = core_model_loading.set_param_for_module

    def copying(model, name, value, *rest):
        return original(model, name, value.clone() if value.ndim == 3 else value, *rest)

    monkeypatch.setattr(core_model_loading, "set_param_for_module", copying)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return quantized.fp8("Qwen3-MoE", tmp_path_factory.mktemp("mixture"))


def with_notes(folder, **settings):
    notes = []
    with events.listening(notes.append):
        return placed(folder, **settings), [note.message for note in notes]


@pytest.mark.parametrize(
    "change",
    [
        reader_is_gone,
        converter_is_gone,
        reader_is_unused,
        converter_is_unused,
        reader_has_another_argument,
        experts_are_copied,
    ],
)
def test_a_model_is_loaded_whole_where_it_cannot_be_lazily(change, mixture, monkeypatch):
    expected, notes = with_notes(mixture[1], dtype="bfloat16")
    assert not notes
    change(monkeypatch)
    for folder in mixture:
        model, (note,) = with_notes(folder, dtype="bfloat16")
        assert "each rank loads the whole model" in note
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_qlora_needs_no_hooks(tmp_path, monkeypatch):
    release, twin = quantized.bitsandbytes("Llama 3", tmp_path)
    expected = [placed(base, quantize="nf4").state_dict() for base in (release, twin)]
    reader_is_gone(monkeypatch)
    for base, state in zip((release, twin), expected, strict=True):
        model, (_,) = with_notes(base, quantize="nf4")
        torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "gone", "streams"),
    [
        ("llama", ["rename_source_key", "revert_weight_conversion", "_materialize_copy"], True),
        (
            "qwen3_moe",
            ["rename_source_key", "revert_weight_conversion", "_materialize_copy"],
            False,
        ),
        ("qwen3_moe", ["revert_weight_conversion"], False),
    ],
)
def test_a_merge_that_cannot_stream_loads_the_model(family, gone, streams, tmp_path, monkeypatch):
    base, adapter = tiny.model(tmp_path / "base", family), tmp_path / "adapter"
    experts = ["experts.down_proj"] if "moe" in family else None
    config = LoraConfig(r=4, target_modules=["q_proj"], target_parameters=experts)
    cases.make_adapter(base, adapter, config)
    assert cases.merge(adapter, tmp_path / "usual").streamed
    hide(monkeypatch, *gone)
    report = cases.merge(adapter, tmp_path / "merged")
    assert report.streamed == streams and "logits" in report.checks
    assert any("whole model was loaded" in note for note in report.warnings) != streams
    folders = tmp_path / "merged", tmp_path / "usual"
    assert len({tuple(sorted(path.name for path in one.iterdir())) for one in folders}) == 1
    torch.testing.assert_close(*(load_file(one / "model.safetensors") for one in folders))


def test_lesser_names_are_done_without(llama, monkeypatch):
    monkeypatch.delattr(dynamic_module_utils, "TIME_OUT_REMOTE_CODE")
    config = AutoConfig.from_pretrained(llama)
    with compat.never_asking_for_trust():
        model = compat.from_config(lambda given: LlamaForCausalLM(given), config, torch.float16)
    assert model.dtype == torch.float16
    assert not compat.float32_modules(torch.nn.Linear(1, 1))
