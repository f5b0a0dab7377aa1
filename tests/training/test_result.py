"""What training leaves is a checked PEFT folder, and what goes wrong says why."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, BitsAndBytesConfig, GenerationConfig

from launcher.errors import InputError, RunError
from launcher.training.adapter import AdapterFormat
from tests import reference, tiny
from tests.training import runs

pytestmark = pytest.mark.ranks
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def finished(llama, tmp_path_factory):
    run = runs.new_run(tmp_path_factory.mktemp("finished"), llama, adapter={"r": 4})
    assert runs.train(run)
    return run


def held_out_loss(run, rows=runs.HELD_OUT):
    """By plain PEFT, from nothing but the folder."""
    model = peft.AutoPeftModelForCausalLM.from_pretrained(run.adapter, attn_implementation="eager")
    return reference.loss(model, AutoTokenizer.from_pretrained(run.adapter), rows)


def test_plain_peft_loads_the_result_from_its_folder_alone(finished):
    assert held_out_loss(finished) == pytest.approx(
        runs.column(finished, "eval_loss")[-1], abs=1e-5
    )
    assert len({path.stat().st_mode for path in finished.adapter.iterdir()}) == 1


def test_a_run_from_an_adapter_starts_with_its_loss_and_trains_it(finished, llama, tmp_path):
    run = runs.new_run(tmp_path, llama, adapter={"init_from": str(finished.adapter), "r": 4})
    assert runs.train(run, "zero3", 2)
    before, after = runs.column(run, "eval_loss")
    assert before == pytest.approx(runs.column(finished, "eval_loss")[-1], abs=1e-5)
    assert after < before
    first, last = runs.adapter(finished.adapter), runs.adapter(run.adapter)
    assert first.keys() == last.keys()
    assert not any(torch.equal(first[key], last[key]) for key in first)


@pytest.mark.parametrize("fault", ["fewer layers", "wider", "lost tensor"])
def test_an_adapter_that_does_not_fit_is_refused(fault, finished, tmp_path):
    settings = {"fewer layers": {"num_hidden_layers": 1}, "wider": {"intermediate_size": 64}}
    base = tiny.model(tmp_path / "base", **settings.get(fault, {}))
    first = shutil.copytree(finished.adapter, tmp_path / "first")
    if fault == "lost tensor":
        tensors = dict(list(runs.adapter(finished.adapter).items())[1:])
        save_file(tensors, first / "adapter_model.safetensors")
    run = runs.new_run(tmp_path, base, adapter={"init_from": str(first)})
    with pytest.raises(InputError, match="does not fit this model"):
        runs.train(run)


@pytest.mark.parametrize(
    ("tied", "adapter", "engine"),
    [
        (True, {}, "zero3"),
        (False, {}, "fsdp"),
        pytest.param(True, {}, "fsdp", marks=slow),
        pytest.param(False, {}, "zero3", marks=slow),
        pytest.param(True, {"type": "hra"}, "zero3", marks=slow),
        pytest.param(True, {"modules_to_save": ["lm_head"]}, "fsdp", marks=slow),
        pytest.param(False, {"modules_to_save": ["lm_head"]}, "zero3", marks=slow),
    ],
)
def test_new_tokens_are_trained_and_saved(tied, adapter, engine, tmp_path):
    base = tiny.model(tmp_path / "base", tie_word_embeddings=tied)
    rows = [row | {"completion": "<sum>" + row["completion"] + "</sum>"} for row in runs.ROWS]
    held_out = tiny.write_jsonl(tmp_path / "held_out.jsonl", rows[:4])
    settings = {"model": {"new_tokens": ["<sum>", "</sum>"]}, "data": {"eval": str(held_out)}}
    alone, spread = (
        runs.new_run(tmp_path / name, base, rows, adapter=adapter, **settings) for name in "ab"
    )
    assert runs.train(alone) and runs.train(spread, engine, 2)
    runs.assert_same_run(spread, alone, tolerance=1e-4)
    loss = runs.column(spread, "eval_loss")[-1]
    assert held_out_loss(spread, rows[:4]) == pytest.approx(loss, abs=1e-5)
    ends = [one for key, one in runs.adapter(spread.adapter).items() if ".layers." not in key]
    # The two rows began alike.
    assert ends and all(not torch.allclose(one[-1], one[-2], atol=1e-3) for one in ends)


def test_an_overfitted_model_stops_at_the_end_of_its_turn(tmp_path):
    """Though its pad token is the end token, and the base's generation config lacks that."""
    base = tiny.model(tmp_path / "base", initializer_range=0.3)
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(base)
    GenerationConfig(eos_token_id=0, repetition_penalty=1.01).save_pretrained(base)
    rows = [{"prompt": letter, "completion": letter.upper() + "!"} for letter in "abcd"]
    run = runs.new_run(tmp_path, base, rows, train={"steps": 60, "learning_rate": 0.01})
    assert runs.train(run)
    generation = GenerationConfig.from_pretrained(run.adapter)
    assert (generation.eos_token_id, generation.repetition_penalty) == ([0, 2], 1.01)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(run.adapter)
    for row in rows:
        question = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(
            question, add_generation_prompt=True, return_tensors="pt"
        )
        generation.max_new_tokens = 10
        answer = model.generate(**prompt, generation_config=generation)
        text = tokenizer.decode(answer[0, prompt["input_ids"].shape[1] :])
        assert text == row["completion"] + "<|im_end|>"


def test_a_loss_that_is_not_finite_names_its_step_and_row(llama, tmp_path):
    base = tiny.model(tmp_path / "base")
    model = reference.base(base)
    model.get_input_embeddings().weight.data[tiny.tokenizer().encode("~")] = torch.nan
    model.save_pretrained(base)
    rows = [*runs.ROWS[:7], {"prompt": "~", "completion": "?"}, *runs.ROWS[7:]]
    run = runs.new_run(tmp_path, base, rows)
    with pytest.raises(RunError, match=r"loss of step 2 is not finite, on the rows \S+l:8\. "):
        runs.train(run, "ddp", 2)
    assert runs.column(run, "step") == [0, 1] and not run.adapter.exists()


def test_a_float16_overflow_repeats_the_step_at_a_lower_scale(llama, tmp_path):
    """With one label to a step, the first scale times its gradient is beyond float16."""
    rows, train = [{"prompt": "Hello", "completion": "a"}], {"steps": 3}
    sections = {"adapter": {"lora_alpha": 128}, "train": train}
    half, full = (
        runs.new_run(tmp_path / dtype, llama, rows, model={"dtype": dtype}, **sections)
        for dtype in ("float16", "float32")
    )
    assert runs.train(half) and runs.train(full)
    manifest = json.loads((half.checkpoints / "step-3" / "checkpoint.json").read_text())
    assert manifest["loss_scale"] < 2**16
    for key in ("loss", "grad_norm"):
        assert runs.column(half, key) == pytest.approx(runs.column(full, key), rel=1e-2)


def test_an_unchanged_adapter_is_no_success(llama, tmp_path):
    run = runs.new_run(tmp_path, llama, train={"steps": 1, "warmup_steps": 1})
    with pytest.raises(RunError, match="did not change the adapter"):
        runs.train(run)
    assert not run.adapter.exists()


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (None, "is missing"),
        (torch.zeros(0), "has shape"),
        (torch.full((4, 32), torch.inf), "finite"),
    ],
)
def test_a_broken_tensor_is_found_on_reading_back(value, problem, finished, llama, tmp_path):
    model = peft.get_peft_model(
        reference.base(llama), peft.LoraConfig(r=4, target_modules="all-linear")
    )
    adapter_format = AdapterFormat.of(model, model)
    adapter_format.verify(finished.adapter)
    tensors = runs.adapter(finished.adapter)
    key = "base_model.model.model.layers.1.self_attn.v_proj.lora_A.weight"
    del tensors[key]
    save_file(
        tensors | ({} if value is None else {key: value}), tmp_path / "adapter_model.safetensors"
    )
    with pytest.raises(RunError, match=f"{key}.* {problem}"):
        adapter_format.verify(tmp_path)


@pytest.mark.parametrize(
    ("kind", "ranks"), [("nf4", 2), ("int8", 1), pytest.param("int8", 2, marks=slow)]
)
def test_qlora_follows_plain_peft_on_the_quantized_base(kind, ranks, tmp_path, capsys):
    base = tiny.model(tmp_path / "base", hidden_size=64, intermediate_size=128, head_dim=16)
    run = runs.new_run(tmp_path, base, model={"quantize": kind})
    assert not runs.train(run, "ddp", ranks, stop_after_lines=4)
    assert runs.train(run, "ddp", ranks)
    assert "warning: this model" not in capsys.readouterr().out
    quantization = BitsAndBytesConfig(
        load_in_8bit=kind == "int8",
        load_in_4bit=kind == "nf4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
    )
    expected = runs.by_reference(run, quantization_config=quantization, device_map="cpu")
    if kind == "nf4":
        runs.assert_matches_reference(run, expected)
    else:  # It rounds activations to 8 bits, which magnifies any difference in float32's last.
        assert runs.column(run, "loss") == pytest.approx(expected.losses, rel=2**-8)
    unquantized = reference.loss(reference.base(base), tiny.tokenizer(), runs.HELD_OUT)
    before = runs.column(run, "eval_loss")[0]
    assert before != pytest.approx(unquantized, abs=1e-4)
    assert held_out_loss(run) < unquantized - 0.3
