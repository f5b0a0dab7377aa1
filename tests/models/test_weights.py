"""Loading holds none of the base until an engine asks for it."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from launcher.artifacts import hub
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.models.loading import load
from launcher.models.weights import unmap
from tests import reference, tiny


def loaded(base, dtype):
    config = Config(output="run", model={"name": "base", "dtype": dtype}, data={"train": "rows"})
    return load(config, hub.pin(str(base)), None, [], torch.device("cpu"))


def resident(file):
    """The bytes of a mapped file that count against this process."""
    total, inside = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if not line.split()[0].endswith(":"):
            inside = line.endswith(str(file))
        elif inside and line.startswith("Rss:"):
            total += 1024 * int(line.split()[1])
    return total


def test_weights_are_neither_cast_nor_fused_until_they_are_placed(tmp_path):
    base = tiny.model(tmp_path, "qwen3_moe", hidden_size=1024, moe_intermediate_size=1024)
    file = base / "model.safetensors"
    model, weights = loaded(base, "bfloat16")
    frozen = [one for one in model.parameters() if not one.requires_grad]
    in_memory = [one.untyped_storage() for one in frozen if one.untyped_storage().resizable()]
    assert sum(storage.nbytes() for storage in in_memory) < 100
    for parameter in frozen:
        weights.place(parameter, "cpu")
        assert resident(file) < file.stat().st_size / 4
    expected = reference.base(base, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(model.unload().state_dict(), expected, atol=0, rtol=0)


def test_memory_without_a_file_behind_it_is_never_given_up():
    tensor = torch.frombuffer(bytearray(b"\x01" * 2**22), dtype=torch.uint8)
    unmap(tensor)
    assert tensor.all()


def test_a_pickled_checkpoint_loads_alike(tmp_path):
    base = tiny.model(tmp_path, hidden_size=512, intermediate_size=512)
    expected = {key: one.clone() for key, one in load_file(base / "model.safetensors").items()}
    (base / "model.safetensors").unlink()
    torch.save(expected, base / "pytorch_model.bin")
    model, weights = loaded(base, "float32")
    for parameter in model.parameters():
        weights.place(parameter, "cpu", copy=True)
    torch.testing.assert_close(dict(model.unload().state_dict()), expected, atol=0, rtol=0)


def test_a_base_without_a_head_is_refused(tmp_path):
    base = tiny.model(tmp_path)
    reference.base(base).model.save_pretrained(base)
    with pytest.raises(InputError, match=r"lacks 1 weights .* lm_head\.weight"):
        loaded(base, "float32")
