"""Ways in which merges have gone wrong with other tools."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer, BitsAndBytesConfig, GenerationConfig

from tests import tiny
from tests.merging import cases


def test_an_added_token_in_a_padded_embedding_keeps_its_rows_and_tokenizer(bases, tmp_path):
    adapter, output = tmp_path / "adapter", tmp_path / "merged"
    model = cases.load(bases("llama"))
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8)
    trained = cases.make_adapter(bases("llama"), adapter, LoraConfig(), model=model)
    tokenizer.save_pretrained(adapter)
    assert not cases.merge(adapter, output).warnings
    merged = cases.load(output)
    assert merged.config.vocab_size == 264
    assert merged.get_input_embeddings().weight.equal(trained.get_input_embeddings().weight)
    assert cases.difference(merged, trained, torch.arange(264)[None]) < 1e-4
    assert AutoTokenizer.from_pretrained(output).encode("<tool>") == [tiny.VOCABULARY]


def test_what_was_learnt_on_a_4_bit_base_is_kept_in_unquantized_weights(bases, tmp_path):
    base, adapter = bases("qwen3"), tmp_path / "adapter"
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = cases.load(base, quantization_config=nf4, device_map="cpu")
    quantized.save_pretrained(tmp_path / "quantized")
    model = get_peft_model(
        quantized, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    ).train()
    ids = cases.IDS[:, 10:26]
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    losses = []
    for _ in range(20):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.save_pretrained(adapter)

    cases.merge(adapter, tmp_path / "merged")

    merged = cases.load(tmp_path / "merged")
    assert {t.dtype for t in load_file(tmp_path / "merged/model.safetensors").values()} == {
        torch.float32
    }
    assert cases.difference(merged, cases.in_plain_peft(base, adapter)) < 1e-4
    learnt = losses[0] - losses[-1]
    assert learnt > 1
    assert losses[0] - merged(input_ids=ids, labels=ids).loss > 0.9 * learnt
    cases.merge(adapter, tmp_path / "other", base=tmp_path / "quantized", dtype="float32")
    assert cases.difference(cases.load(tmp_path / "other"), model) < 1e-4


@pytest.mark.parametrize("template", [None, "{{ 'the base has another' }}"])
def test_the_merged_folder_alone_renders_and_stops_as_training_did(bases, lora, template, tmp_path):
    base = shutil.copytree(bases("llama"), tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    tokenizer = tiny.tokenizer(template)
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(base)
    settings = {"do_sample": True, "temperature": 0.6, "max_new_tokens": 77}
    GenerationConfig(eos_token_id=0, **settings).save_pretrained(base)
    adapter = shutil.copytree(lora, tmp_path / "adapter")
    tokenizer.chat_template = tiny.CHATML
    tokenizer.save_pretrained(adapter)

    cases.merge(adapter, tmp_path / "merged", base=base)

    shutil.rmtree(base)
    shutil.rmtree(adapter)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    merged = AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert merged.apply_chat_template(turns) == tokenizer.apply_chat_template(turns)
    generation = json.loads((tmp_path / "merged/generation_config.json").read_text())
    assert generation["eos_token_id"] == [0, tokenizer.convert_tokens_to_ids("<|im_end|>")]
    assert settings.items() <= generation.items()
