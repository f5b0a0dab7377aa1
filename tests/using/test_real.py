"""The quickstart's model, trained with rsLoRA, through every way to use it."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest

import launcher
from launcher.config.export import ExportConfig
from launcher.errors import RunError
from launcher.exporting import stage
from launcher.exporting.output import ExportJob
from launcher.exporting.serving import Endpoint
from launcher.runs.folder import RunFolder
from tests import tiny
from tests.driver import ROOT
from tests.using.conftest import in_plain_peft
from tests.using.test_export import with_scale

pytestmark = [pytest.mark.slow, pytest.mark.ranks]

QUICKSTART = ROOT / "examples" / "quickstart"
PROMPTS = [json.loads(line)["prompt"] for line in (QUICKSTART / "held_out.jsonl").open()]
PROMPTS += ["What is the capital of France?", "Write a haiku on herons.", "What is 12 + 30?"]
PROMPTS += ["Who are you?"]
MOST = 24


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory):
    overrides = {"adapter.use_rslora": True, "adapter.lora_alpha": 8}
    output = {"output": tmp_path_factory.mktemp("quickstart") / "run"}
    return launcher.submit(QUICKSTART / "run.yaml", overrides | output)


@pytest.fixture(scope="module")
def expected(quickstart):
    base = RunFolder(quickstart.path).plan().model.path
    return in_plain_peft(base, quickstart.adapter, PROMPTS, MOST)


@contextmanager
def started(command, folder, port, **variables):
    """As a user would, by the command of the export's card. Gives a function that posts to it."""

    def post(path, body):
        url, content = f"http://127.0.0.1:{port}{path}", json.dumps(body).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(300):
            with suppress(OSError), direct.open(url, content) as response:
                return json.load(response)
            time.sleep(0.2)
        pytest.fail(f"{command} does not answer")

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(
        ["sh", "-c", f"exec {command}"], cwd=folder, env=os.environ | variables, **quiet
    )
    try:
        yield post
    finally:
        server.terminate()
        server.wait()


def as_messages(prompt):
    return [{"role": "user", "content": prompt}]


def of_llama_server(command, folder):
    port = Endpoint.free("").port
    with started(f"{command} --port {port}", folder, port) as post:
        asked = (
            {"messages": as_messages(p), "temperature": 0, "max_tokens": MOST} for p in PROMPTS
        )
        answers = [post("/v1/chat/completions", one) for one in asked]
    return [answer["choices"][0]["message"]["content"] for answer in answers]


def test_predict(quickstart, expected, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": one} for one in PROMPTS])
    done = launcher.predict(quickstart, rows, tmp_path / "out.jsonl", max_new_tokens=MOST)
    assert [json.loads(line)["prediction"] for line in done.output.open()] == expected


def test_llama_server_with_the_merged_model(quickstart, expected, tools):
    done = launcher.export(quickstart, "gguf")
    assert of_llama_server(done.report["command"], done.output) == expected


def test_llama_server_with_base_and_adapter(quickstart, expected, tools, tmp_path):
    from launcher.exporting.llama_cpp import LlamaCpp

    done, base = launcher.export(quickstart, "gguf", adapter=True), tmp_path / "base.gguf"
    source = RunFolder(quickstart.path).plan().model.path
    LlamaCpp.of(ExportConfig(format="gguf")).convert(source, base, ["--outtype", "f32"], False)
    command = done.report["command"].replace("BASE.gguf", str(base))
    assert of_llama_server(command, done.output) == expected


def test_ollama(quickstart, expected, tools, tmp_path):
    done, port = launcher.export(quickstart, "ollama"), Endpoint.free("").port
    own = {"HOME": str(tmp_path), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with started("ollama serve", done.output, port, **own) as post:
        time.sleep(2)
        create = done.report["command"].partition(" && ")[0].split()
        subprocess.run(
            create, cwd=done.output, env=os.environ | own, check=True, capture_output=True
        )
        asked = {"model": create[-1], "stream": False, "options": {"num_predict": MOST}}
        answers = [post("/api/chat", asked | {"messages": as_messages(p)}) for p in PROMPTS]
    assert [answer["message"]["content"] for answer in answers] == expected


def test_fewer_bits_pass_and_the_scale_of_a_plain_lora_fails(quickstart, tools, monkeypatch):
    """llama.cpp's own adapter converter gives rsLoRA that scale."""
    run = RunFolder(quickstart.path)
    kinds = ("bf16", "f16", "q8_0", "q4_k_m")
    jobs = [ExportJob(run, run.config(), ExportConfig(format="gguf", quantize=k)) for k in kinds]
    adapter = ExportJob(run, run.config(), ExportConfig(format="gguf", adapter=True), replace=True)
    reference = stage._reference([adapter])
    monkeypatch.setattr(stage, "_reference", lambda _: reference)
    for _, report, _ in stage.export(jobs):
        print(report.name, report.headline(), *report.checked, sep="\n  ", file=sys.stderr)
        assert report.retained_gain > 0.9
    reference = with_scale(reference, 16**-0.5)
    with pytest.raises(RunError, match="computes another model"):
        list(stage.export([adapter]))
