"""Exports, against the real llama-server and Ollama."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import load_file

from launcher.config.export import ExportConfig
from launcher.errors import InputError, RunError
from launcher.exporting import gguf_model, ollama, stage, vllm
from launcher.exporting.factors import FoldedFactors
from launcher.exporting.llama_cpp import LlamaCpp
from launcher.exporting.output import ExportJob
from launcher.exporting.reference import Reference
from launcher.runs.folder import RunFolder
from tests.using.conftest import END, SYSTEM

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module")
def reference(tuned):
    run = RunFolder(tuned.path)
    return Reference.of(run, run.config(), prompts=8, fold=True)


@pytest.fixture(scope="module")
def _conversions(tmp_path_factory):
    """The converter takes seconds to start, so it runs once for each model and type."""
    folder, convert = tmp_path_factory.mktemp("converted"), LlamaCpp.convert

    def once(tools, model, target, options, **more):
        if not (kept := folder / f"{model.name}-{options[1]}").exists():
            convert(tools, model, kept, options, **more)
        shutil.copyfile(kept, target)

    return once


@pytest.fixture
def export(tuned, reference, tools, _conversions, monkeypatch, tmp_path):
    monkeypatch.setattr(LlamaCpp, "convert", _conversions)
    monkeypatch.setattr(stage, "_reference", lambda _: export.reference)

    def export(replace=False, **settings):
        run = RunFolder(tuned.path)
        job = ExportJob(run, run.config(), ExportConfig(**settings), tmp_path / "out", replace)
        [(_, report, export.skipped)] = stage.export([job])
        return report

    export.reference, export.folder = reference, tmp_path / "out"
    return export


def names(folder):
    return {path.name for path in folder.iterdir() if not path.name.endswith(".lock")}


def test_ollama_and_llama_server_give_the_trained_answers(export, tuned):
    report = export(format="ollama")
    assert (report.checked_by, report.not_checked) == (["llama-server", "Ollama"], [])
    assert report.equal_answers == report.prompts == 8
    assert report.retained_gain == pytest.approx(1, abs=1e-3)
    assert report.losses.trained == pytest.approx(tuned.status()["eval_loss"], abs=1e-4)
    assert all(END in line for line in report.checked if "stop token" in line)
    modelfile = (export.folder / "Modelfile").read_text()
    assert f'SYSTEM """{SYSTEM}"""' in modelfile
    assert names(export.folder) == {
        "model.gguf",
        "Modelfile",
        "README.md",
        "export.json",
        ".manifest",
    }
    for path in export.folder.iterdir():
        assert str(tuned.path.parents[1]).encode() not in path.read_bytes(), path


def test_the_adapter_alone_has_its_scales_folded_in(export):
    report = export(format="gguf", adapter=True)
    assert (report.checked_by, report.equal_answers) == (["llama-server"], 8)
    assert "--lora adapter.gguf --chat-template-file chat_template.jinja" in report.command
    assert "model.gguf" not in names(export.folder)


def test_a_quantized_export_says_what_it_retains(export):
    report = export(format="gguf", quantize="q4_0")
    assert "before quantization" in report.checked[0]
    losses = report.losses
    assert losses.trained < losses.served < losses.base
    assert report.retained_gain == (losses.base - losses.served) / (losses.base - losses.trained)
    kept = (export.folder / "model.gguf").read_bytes()
    with pytest.raises(RunError, match=r"q4_0 retains \d+% of the gain"):
        export(format="gguf", quantize="q4_0", min_retained=1, replace=True)
    assert (export.folder / "model.gguf").read_bytes() == kept


def with_scale(reference, scale):
    factors = {name: FoldedFactors(a, b * scale) for name, (a, b) in reference.factors.items()}
    return replace(reference, factors=factors)


def without_system(export, monkeypatch):
    template = export.folder.with_name("wrong.jinja")
    template.write_text(export.reference.prompter.tokenizer.chat_template.replace(SYSTEM, ""))
    options = ["--jinja", "--chat-template-file", template]
    monkeypatch.setattr(gguf_model, "_template_options", lambda _: options)


def edit_modelfile(monkeypatch, old, new):
    write = ollama.modelfile
    monkeypatch.setattr(ollama, "modelfile", lambda *given: write(*given).replace(old, new))


PLANTED = {
    "template": ({"format": "gguf"}, "llama-server has another chat template"),
    "modelfile": ({"format": "ollama"}, "Ollama has another chat template"),
    "stop": ({"format": "gguf"}, f"llama-server does not stop at {END}"),
    "modelfile-stop": ({"format": "ollama"}, f"Ollama does not stop at {END}"),
    "scale": ({"format": "gguf", "adapter": True}, "llama-server computes another model"),
    "peft-scale": ({"format": "vllm"}, "PEFT computes another model"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_fails_the_export(export, fault, monkeypatch, tmp_path):
    if fault == "template":
        without_system(export, monkeypatch)
    elif fault == "modelfile":
        edit_modelfile(monkeypatch, "assistant\\n", "model\\n")
    elif fault.endswith("scale"):
        export.reference = with_scale(export.reference, 0.8)
    else:
        monkeypatch.setattr(gguf_model, "_overrides", lambda _: [])
        edit_modelfile(monkeypatch, "PARAMETER stop", "# stop")
    if fault.startswith("modelfile"):
        monkeypatch.setattr(gguf_model, "_check", lambda *_: None)
    settings, problem = PLANTED[fault]
    with pytest.raises(RunError) as failure:
        export(**settings)
    assert problem in str(failure.value)
    assert names(tmp_path) <= {"wrong.jinja"}


def test_without_a_server_it_says_what_was_not_checked(export, monkeypatch):
    find = LlamaCpp.find
    monkeypatch.setattr(
        LlamaCpp, "find", lambda own, name: None if "server" in name else find(own, name)
    )
    report = export(format="gguf")
    assert (report.checked, report.is_served) == ([], False)
    assert "llama-server is not installed" in report.not_checked[0]
    assert "Not checked" in (export.folder / "README.md").read_text()


def test_vllm_gets_one_rank_and_the_scale_one(export):
    report = export(format="vllm")
    settings = json.loads((export.folder / "adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"]) == (8, 8)
    assert settings.keys().isdisjoint({"use_rslora", "rank_pattern", "alpha_pattern"})
    tensors = load_file(export.folder / "adapter_model.safetensors")
    assert {min(one.shape) for one in tensors.values()} == {8}
    assert (report.checked_by, report.equal_answers, report.is_served) == (["PEFT"], 8, False)
    assert "vLLM" in report.not_checked[0]
    assert report.command == (
        "vllm serve BASE --enable-lora --max-lora-rank 8 --lora-modules run=. "
        "--generation-config . --chat-template chat_template.jinja"
    )


def test_only_an_untouched_export_is_replaced(export):
    export(format="vllm", check=False)
    export(format="vllm", check=False)
    assert export.skipped
    with pytest.raises(InputError, match="--replace"):
        export(format="gguf", check=False)
    for name in ("notes.txt", "README.md"):
        before = Path(export.folder, name).read_bytes() if name == "README.md" else None
        (export.folder / name).write_text("Mine.")
        with pytest.raises(InputError, match=f"holds {name}"):
            export(format="gguf", check=False, replace=True)
        assert (export.folder / name).read_text() == "Mine."
        (export.folder / name).write_bytes(before) if before else (export.folder / name).unlink()
    export(format="gguf", check=False, replace=True)
    assert names(export.folder) == {"model.gguf", "README.md", "export.json", ".manifest"}
    assert names(export.folder.parent) == {"out"}


def test_an_export_that_a_kill_left_aside_is_put_back(export):
    export(format="vllm", check=False)
    export.folder.rename(export.folder.with_name(".out.earlier"))
    export(format="vllm", check=False)
    assert export.skipped
    assert names(export.folder.parent) == {"out"}


@pytest.mark.slow
def test_vllm_is_asked_where_it_is_installed(export, tmp_path, monkeypatch):
    program = tmp_path / "vllm"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -m tests.using.vllm_stand_in "$@"\n')
    program.chmod(0o755)
    monkeypatch.setattr(vllm.gpus, "usable", lambda: 1)
    monkeypatch.setattr(vllm.shutil, "which", lambda _: str(program))
    report = export(format="vllm")
    assert (report.checked_by, report.is_served) == (["PEFT", "vLLM"], True)
    assert (report.equal_answers, report.not_checked) == (8, [])
