"""Adapters on the experts of every mixture merge into base plus adapter."""

import peft
import pytest

from tests.families import catalog
from tests.families.experts import MIXTURES, expert_parameters
from tests.matrix import slow_except
from tests.merging import cases


@pytest.mark.parametrize(
    "name", slow_except([("gpt-oss",), ("Llama 4",)], [(one,) for one in MIXTURES])
)
def test_merged_experts_equal_base_plus_adapter(name, tmp_path):
    base = catalog.build(name, tmp_path / "base")
    model = catalog.released(base)
    config = peft.LoraConfig(r=3, target_modules=[], target_parameters=expert_parameters(model))
    trained = cases.make_adapter(base, tmp_path / "adapter", config, model=model)
    cases.merge(tmp_path / "adapter", tmp_path / "merged")
    merged = catalog.released(tmp_path / "merged")
    assert cases.difference(merged, trained) < 1e-4
    assert cases.difference(merged, catalog.released(base)) > 1e-2
