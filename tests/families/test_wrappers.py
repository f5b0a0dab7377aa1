"""Multimodal releases whose class holds its language model in another way than most, and tasks
besides SFT, from `submit` to the merged model."""

import json

import pytest
import torch
import transformers
import yaml

from launcher.models.towers import towers
from tests import tiny
from tests.driver import Run
from tests.families import catalog
from tests.families.adapted import IDS, adapted
from tests.tasks import cases

pytestmark = [pytest.mark.ranks, pytest.mark.slow]

_ROWS = tiny.VOCABULARY


def text_of(name, **changes):
    family = catalog.FAMILIES[name]
    return family.config(**changes).get_text_config().to_dict()


def speaks():
    vision = catalog.FAMILIES["Qwen2.5-VL"].outer["vision_config"]
    audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "d_model": 16, "output_dim": 32}
    text = text_of("Qwen2.5-VL") | {"model_type": "qwen2_5_omni_text"}
    thinker = {"text_config": text, "vision_config": vision, "audio_config": audio}
    thinker["vision_start_token_id"] = _ROWS + 2
    return transformers.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)


def hears():
    audio = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    audio |= {"num_attention_heads": 2}
    return transformers.VoxtralConfig(text_config=text_of("Llama 3"), audio_config=audio)


def only_text():
    """Its class is known only among those that take images."""
    return catalog.FAMILIES["Mistral Small 4"].config().text_config


def saved(config, folder):
    torch.manual_seed(0)
    transformers.AutoModelForMultimodalLM.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    torch.save({}, folder / "spk_dict.pt")  # Qwen2.5-Omni's voices.
    return folder


@torch.no_grad()
def logits(model):
    return getattr(model, "thinker", model)(input_ids=IDS).logits


def assert_adapter_and_merge_agree(base, run):
    merged, whole = catalog.released(run.path / "merged"), catalog.released(base)
    assert type(merged) is type(whole)
    expected = logits(adapted(base, run.path / "adapter").get_base_model())
    torch.testing.assert_close(logits(merged), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(expected, logits(whole), atol=1e-4)
    for name, tower in towers(whole).items():
        torch.testing.assert_close(towers(merged)[name].state_dict(), tower.state_dict())


@pytest.mark.parametrize("config", [speaks, hears, only_text])
def test_a_release_trains_merges_and_answers(config, tmp_path):
    base = saved(config(), tmp_path / "base")
    run = Run(tmp_path, base, steps=3, merge=True, evaluate={"generate": 1, "max_new_tokens": 2})
    assert run.submit()["state"] == "completed"
    assert "computed whole" not in run.logs()
    assert_adapter_and_merge_agree(base, run)


def run_of(task, base, folder, **sections):
    run = Run(folder, base, steps=2, task={"type": task}, merge=True, **sections)
    if make := {"dpo": cases.preferences, "sft": None}.get(task, cases.queries):
        tiny.write_jsonl(folder / "train.jsonl", make(12))
        tiny.write_jsonl(folder / "eval.jsonl", make(4, seed=1))
    settings = yaml.safe_load(run.config.read_text())
    settings["train"]["warmup_steps"] = 0
    run.config.write_text(yaml.safe_dump(settings))
    return run


@pytest.mark.parametrize(("task", "name"), [("dpo", "Qwen3-VL"), ("reranker", "Llama 4")])
def test_other_tasks_of_a_language_model_train_the_released_class(task, name, tmp_path):
    base = catalog.build(name, tmp_path / "base")
    run = run_of(task, base, tmp_path)
    assert run.submit()["state"] == "completed"
    assert_adapter_and_merge_agree(base, run)


@pytest.mark.parametrize("name", ["Llama 4", "Qwen3.5 tied"])
def test_new_tokens_grow_the_released_class(name, tmp_path):
    base = catalog.build(name, tmp_path / "base")
    tokens = [f"<new{number}>" for number in range(15)]
    evaluate = {"generate": 1, "max_new_tokens": 2}
    run = run_of("sft", base, tmp_path, evaluate=evaluate)
    assert run.submit(f"model.new_tokens={json.dumps(tokens)}")["state"] == "completed"
    merged = catalog.released(run.path / "merged")
    assert logits(merged).shape[-1] == len(merged.get_input_embeddings().weight) == _ROWS + 15


def test_an_embedding_model_keeps_its_towers(tmp_path):
    base = catalog.build("Qwen3-VL", tmp_path / "base")
    run = run_of("embedding", base, tmp_path)
    assert run.submit()["state"] == "completed"
    before, after = (transformers.AutoModel.from_pretrained(f) for f in (base, run.path / "merged"))
    torch.testing.assert_close(after.visual.state_dict(), before.visual.state_dict())
    assert not torch.allclose(after(input_ids=IDS)[0], before(input_ids=IDS)[0], atol=1e-5)


def test_a_release_that_has_no_class_without_a_head_is_no_embedding_model(tmp_path):
    run = run_of("embedding", catalog.build("Llama 4", tmp_path / "base"), tmp_path)
    assert "gives logits" in run.cli("check", run.config, code=2)


def test_a_multimodal_classifier_is_trained_as_a_reranker(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    causal = catalog.build("Gemma 3", tmp_path / "causal")
    kind.from_pretrained(causal, num_labels=1).save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    run = run_of("reranker", base, tmp_path)
    assert run.submit()["state"] == "completed"
    assert not any("vision" in key for key in run.adapter())
    expected = logits(adapted(base, run.path / "adapter").get_base_model())
    torch.testing.assert_close(logits(catalog.released(run.path / "merged")), expected)
