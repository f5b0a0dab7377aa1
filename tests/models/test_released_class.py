"""Training on a multimodal release gives what works on the class that its config.json names."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from launcher.artifacts import hub
from launcher.config.schema import Config
from launcher.errors import InputError, RunError
from launcher.models import loading
from launcher.models.head import Head
from launcher.models.tensors import saved_tensors
from launcher.models.towers import is_inside, remove_towers, towers
from launcher.training.adapter import AdapterFormat
from tests import tiny
from tests.families import catalog
from tests.families.adapted import IDS, adapted, logits
from tests.matrix import slow_except
from tests.training import runs

MULTIMODAL = [(name,) for name, family in catalog.FAMILIES.items() if family.outer]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda name: root / name if (root / name).exists() else catalog.build(name, root / name)


def load(base, new_token_ids=(), task="sft", quantize=None, **adapter):
    config = Config(
        output="run",
        model={"name": str(base), "dtype": "float32", "quantize": quantize},
        data={"train": "rows.jsonl"},
        task={"type": task},
        adapter=adapter,
    )
    first = adapter.get("init_from") and hub.pin(adapter["init_from"], adapter=True)
    loading.skeleton(config, hub.pin(str(base)), first, new_token_ids)
    cpu = torch.device("cpu")
    model, weights = loading.load(config, hub.pin(str(base)), first, new_token_ids, cpu)
    for parameter in model.parameters():
        weights.place(parameter, cpu)
    return model.eval()


def save(model, folder):
    folder.mkdir()
    trained = {name: one.detach() for name, one in model.named_parameters() if one.requires_grad}
    AdapterFormat.of(model, model).write(folder, trained)
    return folder


def disturb(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + 0.1 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(("name",), slow_except([("Llama 4",), ("Gemma 3",)], MULTIMODAL))
def test_an_adapter_whose_names_occur_in_a_tower_too_loads_whole(name, family, tmp_path):
    base = family(name)
    targets = ["q_proj", "o_proj", "down_proj"] if "Small 4" not in name else ["o_proj"]
    model = disturb(load(base, target_modules=targets, modules_to_save=["input_layernorm"]))
    whole = catalog.released(base)
    assert type(model.get_base_model()) is type(whole)
    assert not torch.allclose(logits(model), logits(whole), atol=1e-2)
    found = logits(adapted(base, save(model, tmp_path / "adapter")))
    torch.testing.assert_close(found, logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("task", "quantize"), [("sft", None), ("sft", "nf4"), ("embedding", None)])
def test_towers_are_neither_read_nor_held(task, quantize, family, tmp_path):
    """Here they cannot be loaded, since their tensors have the wrong shapes."""
    base = shutil.copytree(family("Mistral Small 3"), tmp_path / "base")
    stored = load_file(base / "model.safetensors")
    text = {key: one for key, one in stored.items() if "language_model" in key or "lm_head" in key}
    assert len(text) < len(stored)
    save_file({k: text.get(k, torch.ones(1)) for k in stored}, base / "model.safetensors")
    inner = load(base, task=task, quantize=quantize).get_base_model()
    assert {name.rpartition(".")[2] for name in towers(inner)} == {
        "vision_tower",
        "multi_modal_projector",
    }
    assert not any(is_inside(key, towers(inner)) for key in inner.state_dict())
    assert all(one.is_meta for tower in towers(inner).values() for one in tower.parameters())
    assert inner(input_ids=IDS)[0].isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mapping"),
    [("Qwen3.5", {r"^model\.language_model": "model"}), ("Llama 4", {r"^language_model\.": ""})],
)
def test_the_language_model_alone_takes_the_adapter_as_the_manual_says(
    name, mapping, family, tmp_path
):
    model = disturb(load(base := family(name)))
    text = transformers.AutoModelForCausalLM.from_pretrained(base)
    loaded = peft.PeftModel.from_pretrained(text, save(model, tmp_path / "a"), key_mapping=mapping)
    torch.testing.assert_close(logits(loaded), logits(model), atol=1e-4, rtol=0)


def test_a_head_scales_and_caps_like_the_model(family):
    model = catalog.released(family("Muse Glimmer"))
    found = Head.of(model).logits(model.model(input_ids=IDS)[0])
    torch.testing.assert_close(found, logits(model))


ON_TEXT = {
    "names": {"target_modules": ["q_proj", "down_proj"]},
    "paths": {
        "target_modules": ["model.layers.1.self_attn.q_proj", "lm_head"],
        "modules_to_save": ["model.norm"],
    },
    "patterns": {
        "target_modules": r"model\.layers\.1\..*_proj|.*down_proj",
        "exclude_modules": r"model\.layers\.\d\.self_attn\.k_proj",
        "rank_pattern": {r"^model\.layers\.1\.self_attn\.q_proj": 2},
        "alpha_pattern": {"model.layers.1.self_attn.v_proj": 3},
    },
    "tokens": {
        "target_modules": ["q_proj"],
        "trainable_token_indices": {"model.embed_tokens": [5, 6], "lm_head": [7]},
    },
}
_CASES = [(name, how) for name in ("Qwen3.5", "Llama 4", "Qwen3.5-MoE") for how in ON_TEXT]


@pytest.mark.parametrize(("name", "how"), slow_except(_CASES[:4], _CASES))
def test_an_adapter_of_the_language_model_alone_goes_on_in_the_released_class(
    name, how, family, tmp_path
):
    base = family(name)
    text = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert type(text) is not type(catalog.released(base))
    theirs = disturb(peft.get_peft_model(text, peft.LoraConfig(**ON_TEXT[how]))).eval()
    theirs.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    ours = load(base, init_from=str(tmp_path / "theirs"))
    torch.testing.assert_close(logits(ours), logits(theirs), atol=1e-5, rtol=0)
    found = logits(adapted(base, save(ours, tmp_path / "ours")))
    torch.testing.assert_close(found, logits(theirs), atol=1e-5, rtol=0)

    def shapes(model):
        return sorted(one.shape for one in saved_tensors(model).values())

    assert shapes(load(base, r=8, **ON_TEXT[how])) == shapes(ours)


@pytest.mark.parametrize("trained", [True, False])
def test_the_towers_keep_what_an_initial_adapter_learnt(trained, family, tmp_path):
    base = family("Gemma 3")
    whole = ["multi_modal_projector"] if trained else None
    config = peft.LoraConfig(target_modules=["q_proj", "fc1"], modules_to_save=whole)
    theirs = peft.get_peft_model(catalog.released(base), config)
    (disturb(theirs) if trained else theirs).save_pretrained(tmp_path / "theirs")
    ours = disturb(load(base, init_from=str(tmp_path / "theirs")))
    folder = save(ours, tmp_path / "ours")

    def of_towers(folder):
        return {k: one for k, one in runs.adapter(folder).items() if "language_model" not in k}

    before = of_towers(tmp_path / "theirs")
    assert before
    torch.testing.assert_close(of_towers(folder), before if trained else {}, atol=0, rtol=0)
    torch.testing.assert_close(logits(adapted(base, folder)), logits(ours), atol=1e-5, rtol=0)


def test_a_vocabulary_that_could_not_be_loaded_again_is_refused(family):
    config = Config(
        output="run",
        model={"name": str(base := family("Llama 3.2 Vision")), "new_tokens": ["<a>"]},
        data={"train": "rows.jsonl"},
    )
    with pytest.raises(InputError, match="its vocabulary cannot grow"):
        loading.skeleton(config, hub.pin(str(base)), None, [tiny.VOCABULARY + 14])


_FULL = [("Qwen3.5 tied", "ddp"), ("Llama 4", "fsdp"), ("Gemma 3", "zero3"), ("Qwen2.5-VL", "ddp")]
_FULL += [("Llama 3.2 Vision", "ddp"), ("Mistral Small 4", "ddp"), ("Gemma 4 E", "ddp")]


@pytest.mark.ranks
@pytest.mark.parametrize(("name", "engine"), slow_except(_FULL[:1], _FULL))
def test_a_fully_trained_release_keeps_its_class_towers_and_names(name, engine, family, tmp_path):
    base = shutil.copytree(family(name), tmp_path / "base")
    (base / "preprocessor_config.json").write_text('{"size": 28}')
    run = runs.new_run(tmp_path, base, adapter={"type": "none"}, train={"steps": 3})
    assert runs.train(run, engine, ranks=1 if engine == "ddp" else 2)
    for file in ("config.json", "preprocessor_config.json"):
        assert json.loads((run.model / file).read_text()) == json.loads((base / file).read_text())
    before, after = (load_file(folder / "model.safetensors") for folder in (base, run.model))
    assert before.keys() == after.keys()
    old, new = catalog.released(base), catalog.released(run.model)
    changed = [k for k, one in new.state_dict().items() if not one.equal(old.state_dict()[k])]
    assert changed and towers(new)
    assert not any(is_inside(key, towers(new)) for key in changed)


def test_a_part_that_embeds_tokens_is_no_tower(monkeypatch):
    """Gemma 3n calls two for any text. Its vision tower needs timm, so another stands in for it."""
    rows, audio = tiny.VOCABULARY, {"hidden_size": 16, "conf_num_hidden_layers": 1}
    config = transformers.Gemma3nConfig(
        text_config=catalog.FAMILIES["Gemma 3n text"].config(),
        audio_config=audio | {"vocab_offset": rows + 8, "vocab_size": 5},
        vision_config={"hidden_size": 16, "vocab_offset": rows + 4, "vocab_size": 4},
    )
    real, theirs = transformers.AutoModel.from_config, config.vision_config
    stand_in = catalog.FAMILIES["Gemma 3"].config().vision_config
    monkeypatch.setattr(
        transformers.AutoModel,
        "from_config",
        lambda config: real(stand_in if config is theirs else config),
    )
    model = transformers.Gemma3nForConditionalGeneration(config).eval()
    expected = logits(model)
    remove_towers(model)
    assert set(towers(model)) == {"model.vision_tower", "model.audio_tower"}
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("trained", [True, False])
def test_a_checkpoint_loses_only_what_never_learnt(trained, llama, tmp_path):
    wider = load(llama, target_modules=["q_proj", "v_proj"])
    folder = save(disturb(wider) if trained else wider, tmp_path / "checkpoint")
    model = load(llama, target_modules=["q_proj"])
    contents = AdapterFormat.of(model, model)
    if trained:
        with pytest.raises(RunError, match=r"differ in .*v_proj"):
            contents.read(folder)
    else:
        assert contents.read(folder).keys() == saved_tensors(model).keys()


@pytest.mark.slow
def test_an_adapter_that_cannot_exclude_modules_names_its_own(family, tmp_path):
    text = transformers.AutoModelForCausalLM.from_pretrained(base := family("Llama 4"))
    config = peft.RoadConfig(target_modules=["q_proj"], group_size=8)
    theirs = disturb(peft.get_peft_model(text, config)).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    ours = save(load(base, init_from=str(tmp_path / "theirs")), tmp_path / "ours")
    torch.testing.assert_close(logits(adapted(base, ours)), logits(theirs), atol=1e-5, rtol=0)
