"""`adapter.init_from` starts from all of an adapter, as plain PEFT loads it."""

import json
import math
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from launcher.checks.skeleton import adapted_skeleton
from launcher.config.series import EvaluateConfig
from launcher.data.cache import Prepared
from launcher.data.prepare import summarize
from launcher.errors import InputError
from launcher.evaluation.stage import evaluate
from launcher.merging.stage import merge_run
from launcher.runs.folder import RunFolder
from launcher.runs.records import Submission
from tests import hub, reference, tiny
from tests.hub import server  # noqa: F401
from tests.series.team import Team
from tests.training import runs

pytestmark = pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")
slow = pytest.mark.slow

TOKENS = ["<sum>", "</sum>", "<done>"]
IDS = [tiny.VOCABULARY + n for n in range(3)]
TEMPLATE = (
    "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}### assistant:\n{% endif %}"
)
ROWS = [row | {"completion": f"<sum>{row['completion']}</sum><more>"} for row in runs.ROWS[:6]]
SHORT = {"steps": 2, "warmup_steps": 0, "schedule": "constant", "weight_decay": 0}
BOTH = ["embed_tokens", "lm_head"]
EXACT, PADDED = IDS[-1] + 1, 288

# The base's rows, the adapter's, whether the embeddings are tied, and PEFT's options.
WAYS = {
    "whole-padded": (tiny.VOCABULARY, PADDED, False, {"modules_to_save": BOTH}),
    "frozen-resized": (tiny.VOCABULARY, EXACT, True, {}),
    "rows": (tiny.VOCABULARY, EXACT, False, {"trainable_token_indices": IDS[::-1]}),
    "spare-untouched": (PADDED, PADDED, False, {}),
    "whole-spare": (PADDED, PADDED, False, {"modules_to_save": BOTH}),
    "whole-shrunk": (PADDED, EXACT, False, {"modules_to_save": BOTH}),
    "whole-tied": (tiny.VOCABULARY, EXACT, True, {"modules_to_save": BOTH}),
    "kept-tied": (
        tiny.VOCABULARY,
        EXACT,
        True,
        {"modules_to_save": BOTH, "ensure_weight_tying": True},
    ),
    "head-alone": (tiny.VOCABULARY, EXACT, True, {"modules_to_save": ["lm_head"]}),
    "embedding-alone": (tiny.VOCABULARY, EXACT, False, {"modules_to_save": ["embed_tokens"]}),
    "frozen-untied": (tiny.VOCABULARY, PADDED, False, {}),
    "frozen-shrunk": (PADDED, EXACT, True, {}),
    "frozen-edited": (PADDED, PADDED, True, {"edited": True}),
    "rows-tied": (PADDED, PADDED, True, {"trainable_token_indices": IDS}),
    "rows-by-layer": (PADDED, PADDED, False, {"trainable_token_indices": dict.fromkeys(BOTH, IDS)}),
    "lora-on-embeddings": (tiny.VOCABULARY, PADDED, False, {"target_modules": ["q_proj", *BOTH]}),
}


def ways(*quick, but=()):
    return [pytest.param(way, marks=[] if way in quick else slow) for way in WAYS if way not in but]


def made_by_peft(folder, way):
    own_rows, rows, tied, options = WAYS[way]
    base = tiny.model(folder / "base", vocab_size=own_rows, tie_word_embeddings=tied)
    model, tokenizer = reference.base(base), tiny.tokenizer(TEMPLATE)
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    model.resize_token_embeddings(rows, mean_resizing=False)
    options = {"r": 4, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | options
    if edited := options.pop("edited", False):
        model.get_input_embeddings().weight.data[IDS] += 0.3
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "first", save_embedding_layers=edited or "auto")
    tokenizer.save_pretrained(folder / "first")
    GenerationConfig(eos_token_id=[2, IDS[2]]).save_pretrained(folder / "first")
    return base, folder / "first"


def loaded(base, adapter, rows, **options):
    model = reference.base(base)
    model.resize_token_embeddings(rows, mean_resizing=False)
    model = peft.PeftModel.from_pretrained(model, adapter, **options).eval()
    return model, AutoTokenizer.from_pretrained(adapter)


def starting_from(folder, base, first, rows=ROWS, **sections):
    """Checked as before the queue."""
    sections = {"train": SHORT, "adapter": {"init_from": str(first)}} | sections
    run = runs.new_run(folder, base, rows, rows[:4], **sections)
    plan = run.plan()
    ids = Prepared(plan.data.cache).new_token_ids
    adapted_skeleton(run.config(), plan.model, plan.init_from, ids)
    return run


def notes(run):
    return " ".join(summarize(run.config(), run.plan().model, run.plan().data).notes)


@pytest.mark.parametrize(
    ("way", "engine", "ranks"),
    [
        *(
            pytest.param(*way.values, "ddp", 1, marks=way.marks)
            for way in ways("whole-padded", "frozen-resized", "rows")
        ),
        *(
            pytest.param(way, engine, 2, marks=slow)
            for way in ("whole-padded", "frozen-resized", "rows")
            for engine in ("fsdp", "zero3")
        ),
    ],
)
def test_an_adapter_is_trained_on_as_by_plain_peft(way, engine, ranks, tmp_path):
    base, first = made_by_peft(tmp_path, way)
    run = starting_from(tmp_path, base, first)
    assert runs.train(run, engine, ranks)

    rows = WAYS[way][1]
    model, tokenizer = loaded(base, first, rows, is_trainable=True)
    parameters = [one for one in model.parameters() if one.requires_grad]
    optimizer, losses = torch.optim.AdamW(parameters, lr=2e-3, weight_decay=0), []
    for _ in range(2):
        loss = model(**reference.padded(tokenizer, ROWS)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 2.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert runs.column(run, "loss") == pytest.approx(losses, abs=1e-5)

    expected = reference.loss(model, tokenizer, ROWS)
    model, saved = loaded(base, run.adapter, rows)
    assert reference.loss(model, saved, ROWS) == pytest.approx(expected, abs=1e-5)
    assert (saved.get_vocab(), saved.chat_template) == (tokenizer.get_vocab(), TEMPLATE)
    assert GenerationConfig.from_pretrained(run.adapter).eos_token_id == [2, IDS[2]]

    merge_run(run)
    merged = AutoModelForCausalLM.from_pretrained(run.merged)
    loss = reference.loss(merged, AutoTokenizer.from_pretrained(run.merged), ROWS)
    assert loss == pytest.approx(expected, abs=1e-5)
    assert merged.generation_config.eos_token_id == [2, IDS[2]]


@pytest.mark.parametrize("way", ways("rows", but=["lora-on-embeddings"]))
def test_further_tokens_are_added_to_the_adapters(way, tmp_path):
    base, first = made_by_peft(tmp_path, way)
    # So small a step that the result still shows the adapter that it started from.
    train = SHORT | {"learning_rate": 1e-6}
    run = starting_from(tmp_path, base, first, model={"new_tokens": ["<more>"]}, train=train)
    assert runs.train(run)

    rows = WAYS[way][1]
    before, _ = loaded(base, first, rows)
    after, tokenizer = loaded(base, run.adapter, max(rows, EXACT + 1))
    assert tokenizer.convert_tokens_to_ids([*TOKENS, "<more>"]) == [*IDS, EXACT]
    loss = reference.loss(after, tokenizer, ROWS[:4])
    assert loss == pytest.approx(runs.column(run, "eval_loss")[-1], abs=1e-5)
    ids = torch.tensor([[5, *IDS, 7]])
    old, new = (model(ids).logits[..., :EXACT] for model in (before, after))
    torch.testing.assert_close(new, old, atol=1e-3, rtol=0)
    trainable, _ = loaded(base, run.adapter, max(rows, EXACT + 1), is_trainable=True)
    for layer in trainable.get_input_embeddings(), trainable.get_output_embeddings():
        assert any(one.requires_grad for one in layer.parameters())
    merge_run(run)
    merged = AutoModelForCausalLM.from_pretrained(run.merged)
    assert reference.loss(merged, tokenizer, ROWS[:4]) == pytest.approx(loss, abs=1e-5)


def test_dpo_goes_on_with_the_tokens_and_template_of_sft(llama, tmp_path):
    (tmp_path / "mine.jinja").write_text(TEMPLATE)
    settings = {"model": {"new_tokens": TOKENS}, "data": {"template": str(tmp_path / "mine.jinja")}}
    sft = runs.new_run(tmp_path / "sft", llama, ROWS, ROWS[:2], train=SHORT, **settings)
    assert runs.train(sft)
    pairs = [{"prompt": r["prompt"], "chosen": r["completion"], "rejected": "No."} for r in ROWS]
    dpo = starting_from(tmp_path / "dpo", llama, sft.adapter, pairs, task={"type": "dpo"})
    assert f"tokenizer is that of the adapter {sft.adapter}" in notes(dpo)
    assert "the adapter's chat template" in notes(dpo)
    assert runs.train(dpo)

    def preference(adapter, row):
        model, tokenizer = loaded(llama, adapter, EXACT)
        total = 0
        for sign, answer in (1, row["chosen"]), (-1, row["rejected"]):
            batch = reference.padded(tokenizer, [row | {"completion": answer}])
            total -= sign * model(**batch).loss.item() * (batch["labels"] >= 0).sum().item()
        return total

    gains = [preference(dpo.adapter, row) - preference(sft.adapter, row) for row in pairs[:4]]
    assert runs.column(dpo, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert runs.column(dpo, "eval_margin")[-1] == pytest.approx(0.1 * sum(gains) / 4, abs=1e-4)


@slow
def test_a_run_is_scored_after_its_first_adapter_is_gone(tmp_path):
    base, first = made_by_peft(tmp_path, "frozen-resized")
    run = starting_from(tmp_path, base, first)
    assert runs.train(run)
    run.write("train", run.record("train").model_copy(update={"state": "completed"}))
    shutil.rmtree(first)
    config = run.config().model_copy(update={"evaluate": EvaluateConfig(generate=2)})
    loss = reference.loss(*loaded(base, run.adapter, EXACT), ROWS[:4])
    assert evaluate(run, config, None)[0].metrics["candidate"]["loss"] == pytest.approx(
        loss, abs=1e-5
    )


@slow
def test_a_warm_start_begins_where_the_current_model_ended(llama, tmp_path):
    (tmp_path / "mine.jinja").write_text(TEMPLATE)
    sections = {"model": {"new_tokens": ["sky", "rose"]}, "data": {"template": "mine.jinja"}}
    team = Team(tmp_path, llama, train={"steps": 15}, retrain={"warm_start": True}, **sections)
    team.retrain()
    team.add([{"prompt": "7: lime", "completion": "green"}])
    team.retrain()
    first, second = (RunFolder(team.output / name) for name in ("run-0001", "run-0002"))
    assert second.plan().data.tokenizer == first.adapter
    ended = runs.column(first, "eval_loss")[-1]
    assert runs.column(second, "eval_loss")[0] == pytest.approx(ended, abs=1e-5)
    assert second.record("evaluate").state == "completed"


def test_a_checkpoint_is_started_from_with_the_tokenizer_of_its_run(tmp_path):
    base, first = made_by_peft(tmp_path, "whole-spare")
    run = starting_from(tmp_path, base, first)
    assert runs.train(run)
    run.write("submission", Submission(stages=["train"]))
    text, has_token = first_text(starting_from(tmp_path / "next", base, run.checkpoints / "step-2"))
    assert text.startswith("### user") and has_token


def test_an_adapter_from_the_hub_brings_its_tokenizer(server, tmp_path):  # noqa: F811
    base, first = made_by_peft(tmp_path, "whole-padded")
    server.add("owner/first", hub.contents(first))
    run = starting_from(tmp_path, base, "owner/first")
    text, has_token = first_text(run)
    assert text.startswith("### user") and has_token
    assert Prepared(run.plan().data.cache).stop_token_ids == [2, IDS[2]]


def test_a_saved_alpaca_prompt_renders_rows_as_it_did(tmp_path):
    base = tiny.model(tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    rows = [{"instruction": "Add.", "input": f"{n} and 2", "output": f"{n + 2}"} for n in range(4)]
    first = runs.new_run(tmp_path, base, rows, rows, train=SHORT)
    assert runs.train(first)
    assert first_text(starting_from(tmp_path / "next", base, first.adapter, rows)) == first_text(
        first
    )


def first_text(run):
    data = Prepared(run.plan().data.cache)
    ids = data.train[0][0].tolist()
    return AutoTokenizer.from_pretrained(data.tokenizer_folder).decode(ids), IDS[0] in ids


def test_a_template_in_the_config_wins_over_the_adapters(tmp_path):
    base, first = made_by_peft(tmp_path, "whole-spare")
    (tmp_path / "mine.jinja").write_text(tiny.CHATML)
    run = starting_from(tmp_path, base, first, data={"template": str(tmp_path / "mine.jinja")})
    text, has_token = first_text(run)
    assert text.startswith("<|im_start|>user") and has_token


@pytest.mark.parametrize(
    ("kept", "start", "has_token"),
    [
        ([], "<|im_start|>user", False),
        (["tokenizer.json", "tokenizer_config.json"], "<|im_start|>user", True),
        (["chat_template.jinja"], "### user", False),
        (["chat_template.jinja", "added_tokens.json"], "### user", True),
    ],
)
def test_what_an_adapters_folder_lacks_is_the_bases(kept, start, has_token, tmp_path):
    base, first = made_by_peft(tmp_path, "whole-spare")
    (first / "added_tokens.json").write_text(json.dumps(dict(zip(TOKENS, IDS, strict=True))))
    for path in list(first.iterdir()):
        if not path.name.startswith("adapter_") and path.name not in kept:
            path.unlink()
    run = starting_from(tmp_path, base, first)
    text, found = first_text(run)
    assert text.startswith(start) and found == has_token
    assert ("has none" in notes(run)) != has_token


def renamed(folder, names):
    text = (folder / "tokenizer.json").read_text()
    for old, new in names:
        text = text.replace(json.dumps(old), json.dumps(new))
    (folder / "tokenizer.json").write_text(text)


def test_a_tokenizer_that_conflicts_with_the_bases_is_refused(tmp_path):
    base, first = made_by_peft(tmp_path, "whole-spare")
    renamed(first, [("a", "swap"), ("b", "a"), ("swap", "b")])
    with pytest.raises(InputError, match=r"init_from: .* 'b' in the adapter and 'a' in the base"):
        starting_from(tmp_path, base, first)


@pytest.mark.parametrize("token", ["<|reserved_special_token_0|>", "<tool_call>"])
def test_an_adapter_may_rename_only_a_token_that_the_base_holds_free(token, tmp_path):
    base, first = made_by_peft(tmp_path, "whole-spare")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([token], special_tokens=True)
    tokenizer.save_pretrained(base)
    if "reserved" in token:
        assert first_text(starting_from(tmp_path, base, first))[1]
    else:
        with pytest.raises(InputError, match="token 259 is '<sum>' in the adapter"):
            starting_from(tmp_path, base, first)


@pytest.mark.parametrize("fault", ["wider", "more tokens", "lost rows"])
def test_embeddings_that_do_not_fit_are_refused(fault, tmp_path):
    base, first = made_by_peft(tmp_path, "rows-tied" if fault == "lost rows" else "whole-shrunk")
    if fault == "wider":
        tiny.model(base, hidden_size=64)
    elif fault == "more tokens":
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens([*TOKENS, "<one>", "<two>"], special_tokens=True)
        tokenizer.save_pretrained(base)
    else:
        tensors = load_file(first / "adapter_model.safetensors")
        kept = {key: one for key, one in tensors.items() if "lora" in key}
        save_file(kept, first / "adapter_model.safetensors")
    with pytest.raises(InputError, match=r"init_from: .* does not fit"):
        runs.train(starting_from(tmp_path, base, first))
