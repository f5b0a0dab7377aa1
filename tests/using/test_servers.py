"""Other people's templates and architectures in the real servers."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import pytest

import launcher
from launcher.config.export import ExportConfig
from launcher.exporting import stage
from launcher.exporting.output import ExportJob
from launcher.runs.folder import RunFolder
from tests import tiny
from tests.using.conftest import new_run

pytestmark = [pytest.mark.slow, pytest.mark.ranks]


@pytest.fixture(scope="module")
def known_tokenizer():
    from huggingface_hub import snapshot_download

    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="tokenizer*")


def trained(folder, tokenizer, architecture, sizes=(), overrides=(), **sections):
    from transformers import AutoTokenizer

    sizes = {"vocab_size": 49152, "hidden_size": 64, "head_dim": 16, **dict(sizes)}
    base = tiny.model(folder / "base", architecture, **sizes)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(base)
    run = new_run(folder, base, steps=12, adapter={"use_rslora": True}, **sections)
    run.submit(*overrides)
    return RunFolder(run.path)


def exported(run, *settings):
    jobs = [ExportJob(run, run.config(), ExportConfig(**one)) for one in settings]
    return [report for _, report, _ in stage.export(jobs)]


def test_a_model_that_learnt_from_rewards_is_checked_on_its_prompts(
    tmp_path, known_tokenizer, tools
):
    (tmp_path / "mine.py").write_text("def long(completions): return [*map(len, completions)]")
    task = {"type": "grpo", "rewards": ["mine.py:long"], "samples": 2, "max_new_tokens": 2}
    [report] = exported(trained(tmp_path, known_tokenizer, "llama", task=task), {"format": "gguf"})
    assert report.equal_answers == report.prompts >= 7


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        ("qwen3", {}),
        ("granite", {}),
        ("falcon", {"head_dim": ..., "num_kv_heads": 1}),  # Its config derives the first.
        ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    ],
)
def test_an_adapter_follows_the_converters_order(
    tmp_path, known_tokenizer, tools, architecture, sizes
):
    run = trained(tmp_path, known_tokenizer, architecture, sizes)
    for report in exported(run, {"format": "gguf", "adapter": True}, {"format": "gguf"}):
        assert (report.equal_answers, report.not_checked) == (report.prompts, [])
        assert report.prompts >= 7


def of_trl(name):
    return str(files("trl") / "chat_templates" / f"{name}.jinja")


@pytest.mark.parametrize(
    "data",
    [
        {"template": "alpaca"},
        {"template": "llama3"},
        {"template": of_trl("gemma3")},
        {"template": of_trl("mistral_7b_v0_3"), "system_prompt": "Be brief."},
        {"template": of_trl("qwen3"), "template_options": {"enable_thinking": False}},
    ],
    ids=["alpaca", "llama3", "gemma3", "mistral", "qwen3"],
)
def test_a_template_gives_the_same_prompts_in_both_servers(tmp_path, known_tokenizer, tools, data):
    tokens = {
        "llama3": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
        "gemma3": ["<start_of_turn>", "<end_of_turn>"],
    }.get(Path(data["template"]).stem, [])
    overrides = [f"model.new_tokens={json.dumps(tokens)}"]
    run = trained(tmp_path, known_tokenizer, "llama", data=data, overrides=overrides)
    [report] = exported(run, {"format": "ollama"})
    assert (report.checked_by, report.not_checked) == (["llama-server", "Ollama"], [])


@pytest.mark.parametrize("kind", ["dpo", "text", "full", "nf4"])
def test_every_kind_of_run_is_exported(tmp_path, base, tools, kind):
    sections = {
        "dpo": {"task": {"type": "dpo"}},
        "text": {"data": {}},
        "full": {},
        "nf4": {},
    }[kind]
    if kind == "text":
        base = shutil.copytree(base, tmp_path / "base", ignore=lambda *_: ["chat_template.jinja"])
    run = new_run(tmp_path, base, steps=12, **sections)
    for path in tmp_path.glob("*.jsonl") if kind in ("dpo", "text") else ():
        rows = [json.loads(line) for line in path.open()]
        pairs = [
            {"prompt": r["prompt"], "chosen": r["completion"], "rejected": "No."} for r in rows
        ]
        texts = [{"text": " ".join(row.values())} for row in rows]
        tiny.write_jsonl(path, pairs if kind == "dpo" else texts)
    overrides = {"full": ["adapter=null", "adapter.type=none"], "nf4": ["model.quantize=nf4"]}
    run.submit(*overrides.get(kind, ()))
    report = launcher.export(run.path, "ollama", quantize="q8_0").report
    assert report["checked_by"] == ["llama-server", "Ollama"]
    assert report["retained_gain"] == pytest.approx(1, abs=0.1)
    done = launcher.predict(run.path, tmp_path / "eval.jsonl", tmp_path / "out", max_new_tokens=4)
    assert done.rows == 8
