import peft
import pytest

from launcher.compat import peft_targets
from tests.families.experts import base


def test_a_config_is_read_as_peft_reads_it_and_left_as_it_was():
    model, settings = base("Qwen3-MoE"), peft.LoraConfig(target_modules="all-linear")
    read = peft_targets.rewritten(settings, model)
    names = peft_targets.expanded(settings, model).target_modules
    assert settings.target_modules == "all-linear"
    adapted = peft.get_peft_model(model, settings)
    assert read.target_parameters == adapted.active_peft_config.target_parameters != set()
    assert names == set(adapted.targeted_module_names)


def test_a_refusal_is_pefts_own():
    model, settings = base("Mamba 2"), peft.LoraConfig(target_modules=["out_proj"])
    assert peft_targets.refuses(settings, model, "layers.0.mixer.out_proj")
    assert not peft_targets.refuses(settings, model, "layers.0.mixer.in_proj")
    with pytest.raises(ValueError, match="incompatible"):
        peft.get_peft_model(model, settings)
