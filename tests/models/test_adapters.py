import peft
import pytest

from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.models.adapters import peft_config


def config(**adapter):
    return Config(output="run", model={"name": "base"}, data={"train": "rows"}, adapter=adapter)


def stored(folder, settings):
    settings.save_pretrained(folder)
    return PinnedModel(name="first", revision=None, path=folder, fingerprint="")


def test_all_mistakes_are_named_at_once():
    mistakes = {"lora_alfa": 1, "r": 0, "bias": "some", "lora_dropout": 1, "revision": "x"}
    with pytest.raises(InputError) as error:
        peft_config(config(**mistakes), None)
    keys = [problem.partition(":")[0] for problem in error.value.problems]
    assert keys == [f"adapter.{key}" for key in mistakes]
    assert 'Did you mean "lora_alpha"?' in error.value.problems[0]


@pytest.mark.parametrize("init", ["pissa", "pissa_niter_4", "olora", "corda", "loftq"])
def test_an_initialisation_that_alters_the_base_is_refused(init):
    with pytest.raises(InputError, match=r"init_lora_weights: .* rewrites the base"):
        peft_config(config(init_lora_weights=init), None)


def test_an_adapter_whose_loading_alters_the_base_is_refused(tmp_path):
    first = stored(tmp_path, peft.LoraConfig(init_lora_weights="pissa"))
    with pytest.raises(InputError, match=r"init_from: .* rewrites the base"):
        peft_config(config(), first)


def test_settings_of_a_first_adapter_may_be_repeated_but_not_changed(tmp_path):
    first = stored(tmp_path, peft.LoraConfig(r=4, target_modules=["q", "v"], inference_mode=True))
    second = peft_config(config(r=4, target_modules=["v", "q"]), first)
    assert (second.r, second.lora_alpha, second.inference_mode) == (4, 8, False)
    with pytest.raises(InputError, match=r"adapter\.r: 8 differs from the 4 of first"):
        peft_config(config(r=8), first)
    with pytest.raises(InputError, match=r"adapter\.type: first is a lora adapter"):
        peft_config(config(type="oft"), first)


def test_a_number_of_blocks_replaces_the_default_block_size():
    assert peft_config(config(type="oft", r=4), None).oft_block_size == 0
    assert peft_config(config(type="boft", boft_block_num=4), None).boft_block_size == 0
