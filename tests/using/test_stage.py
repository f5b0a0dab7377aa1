"""`export:` in a config: what is refused before the queue, the chained job, and a series."""

import json
import os
from pathlib import Path

import pytest

from launcher.checks import plan
from launcher.config.loading import load
from launcher.errors import InputError
from launcher.prediction.folder import PredictionFolder, Results
from tests import tiny
from tests.testbed import wait_until
from tests.using.conftest import in_plain_peft, new_run
from tests.using.test_predict import predictions

SLURM = {"partition": "batch", "time": "10m"}


def refusal(folder, model, *overrides):
    with pytest.raises(InputError) as caught:
        loaded = load(new_run(folder, model).config, overrides)
        plan.check(loaded.config, place=loaded.place)
    return "\n".join(caught.value.problems)


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        (["export={format: gguf, quantize: q4_km}"], 'Did you mean "q4_k_m"'),
        (["export={format: vllm, quantize: q8_0}"], "this export is an adapter"),
        (["export=[gguf, {format: gguf}]"], "a second time"),
        (["export=true"], "must name a format"),
        (["export=gguf", "task.type=embedding"], "for models that write text"),
        (["retrain.gate.export=true"], "needs an `export:` section"),
        (["export=vllm", "adapter.use_dora=true"], "uses DoRA, which vLLM cannot load"),
        (["export=vllm", "model.new_tokens=[<tool>]"], "Serve the merged model"),
        (["export=vllm", "adapter.target_modules=[lm_head]"], "adapts the embeddings or the head"),
        (["export=vllm", "adapter.bias=all", "adapter.lora_bias=true"], "trains biases"),
        (["export=vllm", "adapter=null", "adapter.type=none"], "has a whole model"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_the_queue(tmp_path, base, overrides, problem):
    assert problem in refusal(tmp_path, base, *overrides)


def test_a_missing_converter_is_named_with_how_to_get_it(tmp_path, base, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    monkeypatch.setattr("launcher.exporting.llama_cpp._DEBIAN_SCRIPTS", "nowhere")
    monkeypatch.setenv("PATH", os.defpath)
    said = refusal(tmp_path, base, "export=gguf")
    assert "convert_hf_to_gguf.py, which is not on the PATH. Get it with `git clone" in said


@pytest.mark.ranks
def test_a_tokenizer_that_the_converter_does_not_know_is_refused(tmp_path, llama, tools):
    assert "does not know this model's tokenizer" in refusal(tmp_path, llama, "export=gguf")


@pytest.mark.slurm
def test_one_submit_trains_merges_and_exports(tmp_path, base, cluster, serving_tools):
    export = {"format": "gguf", "quantize": "Q8_0"}
    run = new_run(tmp_path, base, cluster, steps=12, slurm=SLURM, merge=True, export=export)
    run.environment |= serving_tools
    now = run.submit("--wait")
    assert len(set(run.jobs().values())) == 3
    assert [stage["name"] for stage in now["stages"]] == ["train", "merge", "export"]
    [exported] = now["exports"]
    assert Path(exported["path"], "model.gguf").parent == run.path / "export" / "gguf-q8_0"
    assert (exported["is_served"], exported["not_checked"]) == (True, [])
    assert 0.95 < exported["retained_gain"] < 1.05
    shown = f"{exported['retained_gain']:.0%} of the gain retained"
    assert shown in run.cli("status", run.path)
    run.cli("report", run.path)
    assert shown in (run.path / "report.html").read_text()
    jobs = run.jobs()
    assert run.submit()["state"] == "completed"
    assert run.jobs() == jobs


@pytest.mark.slow
@pytest.mark.slurm
def test_predict_and_export_run_as_jobs_and_outlive_a_preemption(
    tmp_path, base, cluster, serving_tools
):
    run = new_run(tmp_path, base, cluster, steps=12, slurm=SLURM | {"nodes": 2})
    run.environment |= serving_tools
    run.submit("--wait")
    rows = tiny.rows(400, seed=5)
    command = ["predict", run.path, tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "--json"]
    command += ["--max-new-tokens=24", "--batch-size=1", "--output"]
    queued = json.loads(run.cli(*command, output := tmp_path / "jobs.jsonl", "--no-wait"))
    results = Results(PredictionFolder.beside(output))
    wait_until(
        lambda: len({path for path, _ in results.refreshed().places.values()}) == 2, "ranks", 120
    )
    run.preempt()
    assert json.loads(run.cli(*command, output))["state"] == "completed"
    assert int(cluster.job(queued["job"])["Restarts"]) >= 1
    run.cli(*command, tmp_path / "here.jsonl", "slurm=null")
    assert output.read_bytes() == (tmp_path / "here.jsonl").read_bytes()
    prompts = [row["prompt"] for row in rows[:8]]
    assert predictions(output)[:8] == in_plain_peft(base, run.path / "adapter", prompts, 24)

    done = json.loads(run.cli("export", run.path, "--format=ollama", "--quantize=q8_0", "--json"))
    assert done["checked_by"] == ["llama-server", "Ollama"]
    assert (run.path / "logs" / "asked" / "export.log").exists()
    assert not (run.path / "merged").exists()


@pytest.mark.slow
@pytest.mark.ranks
def test_a_series_serves_its_export_and_prunes_it(tmp_path, base, serving_tools):
    retrain = {"keep": 1, "gate": {"export": True, "min_rows": 8, "margin": 100}}
    run = new_run(
        tmp_path, base, steps=12, export="gguf", retrain=retrain, evaluate={"generate": 0}
    )
    run.environment |= {"LLAMA_CPP": serving_tools["LLAMA_CPP"], "PATH": os.defpath}
    assert "needs llama-server" in run.cli("retrain", run.config, code=2)
    run.environment |= serving_tools
    for _ in range(3):
        run.cli("retrain", run.config, "--force")
    assert (run.path / "current" / "export" / "gguf" / "model.gguf").is_file()
    assert (run.path / "current").readlink().name == "run-0003"
    assert not (run.path / "run-0001").exists()
    verdict = json.loads((run.path / "series.json").read_text())["runs"][-1]["verdict"]
    assert "the export gguf: 8 of 8 answers equal" in verdict["checks"][-1]["text"]
    assert run.cli("chat", run.path, "Add 1 and 2", "--max-new-tokens=3").strip()


@pytest.mark.slow
@pytest.mark.ranks
def test_an_extension_renews_its_export_and_a_restart_sets_it_aside(tmp_path, base):
    run = new_run(tmp_path, base, steps=6, export="vllm")
    run.submit()
    weights = run.path / "export" / "vllm" / "adapter_model.safetensors"
    first = weights.read_bytes()
    run.submit("--extend", "train.steps=9")
    assert weights.read_bytes() != first
    run.submit("--restart", "export=null")
    assert not weights.exists()
    assert (run.path / "earlier" / "1" / weights.relative_to(run.path)).exists()
