"""transformers' default configs are of full size."""

import pytest
import torch
from transformers import AutoConfig

from launcher.models import architecture, shrunken
from tests.matrix import slow_except
from tests.models.test_targets import config, pinned

TYPES = ["gpt_oss", "mistral3", "falcon_h1", "gpt2", "deepseek_v4", "qwen3_next", "gemma3n_text"]
TYPES += ["dots3_note_text", "kimi_linear"]


@pytest.mark.parametrize(("kind",), slow_except([("gpt_oss",), ("falcon_h1",)], zip(TYPES)))
def test_a_full_size_model_shrinks_to_a_copy_with_all_its_modules(tmp_path, kind):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    model, state = pinned(tmp_path), torch.get_rng_state()
    copy = shrunken.build(config(), model)
    assert torch.equal(state, torch.get_rng_state())
    with torch.device("meta"):
        real = architecture.build(config(), model, architecture.settings(config(), model))
    assert copy.state_dict().keys() == real.state_dict().keys()
    assert copy.num_parameters() < min(50_000_000, real.num_parameters() / 20)
    assert shrunken.loss(copy).isfinite()


def test_a_model_that_shrinking_breaks_runs_as_it_is(llama, monkeypatch):
    monkeypatch.setitem(shrunken._CAPS, "^head_dim$", 3)
    assert shrunken.build(config(), pinned(llama)).config.head_dim > 3
