"""The `merge` command, and the stage of a run."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoTokenizer, GenerationConfig

from launcher.artifacts import hub
from launcher.cli.app import main
from launcher.config.merge import MergeConfig
from launcher.errors import InputError
from launcher.merging import queued
from launcher.merging.needs import memory_needed
from launcher.merging.stage import merge_run
from tests import tiny
from tests.merging import cases
from tests.training import runs


@pytest.fixture
def command(capsys):
    def call(*arguments, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(["merge", *map(str, arguments), "--json"])
        assert ended.value.code == code
        return json.loads(capsys.readouterr().out)

    return call


def test_the_output_lies_beside_the_adapter_and_is_made_once(command, lora, tmp_path):
    adapter = shutil.copytree(lora, tmp_path / "v1.2")
    first, second = command(adapter, "--dtype", "bfloat16"), command(adapter, "--dtype=bfloat16")
    assert first["output"] == str(tmp_path / "v1.2-merged")
    assert (first["skipped"], second["skipped"]) == (False, True)
    assert (first["changed"], first["checks"]) == (14, ["load", "probe", "read_back", "logits"])
    assert "--replace" in command(adapter, code=2)["errors"][0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--dtype", "fp8"], "--dtype fp8"),
        (["--max-shard-size", "5"], "with its unit"),
        (["--device", "cuda:99"], "no device cuda:99"),
        (["--weight", "1", "--weight", "2"], "once for each adapter"),
        (["--weight", "nan"], "finite"),
        (["--import", "no_such_module"], "--import no_such_module failed"),
    ],
)
def test_wrong_options_are_named(command, lora, arguments, cause, tmp_path):
    assert cause in command(lora, "--output", tmp_path / "out", *arguments, code=2)["errors"][0]
    assert not list(tmp_path.glob("*/"))


def test_refusing_and_skipping_need_no_torch(bases, lora, tmp_path):
    cases.merge(lora, tmp_path / "done")
    for output, code in [(tmp_path / "done", 0), (bases("llama"), 2)]:
        words = ["-X", "importtime", "-m", "launcher", "merge", lora, "--output", output]
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
        assert done.returncode == code
        assert " torch\n" not in done.stderr


@pytest.mark.ranks
def test_a_run_and_its_checkpoints_merge_with_their_tokenizer(command, tmp_path, capsys):
    base = tiny.model(tmp_path / "base", eos_token_id=0)
    rows = [row | {"completion": "<tool>" + row["completion"]} for row in runs.ROWS]
    settings = {"model": {"new_tokens": ["<tool>"]}, "train": {"steps": 3, "checkpoint_steps": 2}}
    run = runs.new_run(tmp_path, base, rows, **settings)
    runs.train(run)
    run.merged.mkdir()
    (run.merged / "config.json").write_text("{")
    with pytest.raises(InputError, match=r"holds config\.json, which no merge wrote"):
        merge_run(run)
    (run.merged / "config.json").unlink()

    merge_run(run)
    merge_run(run)

    assert capsys.readouterr().out.count("Already merged") == 1
    assert command(run.path)["output"] == str(run.merged)
    card = (run.merged / "README.md").read_text()
    assert all(fact in card for fact in (base.name, "<tool>", "learning_rate"))
    assert str(tmp_path) not in card
    adapter, checkpoint = run.adapter.rename(tmp_path / "result"), run.checkpoints / "step-2"
    assert "has no adapter yet" in command(run.path, code=2)["errors"][0]
    command(checkpoint)
    for source, output in [(adapter, run.merged), (checkpoint, run.path / "step-2-merged")]:
        reference = cases.in_plain_peft(base, source, tiny.VOCABULARY + 1)
        ids = torch.arange(tiny.VOCABULARY + 1)[None]
        assert cases.difference(cases.load(output), reference, ids) < 1e-4
        assert AutoTokenizer.from_pretrained(output).encode("<tool>") == [tiny.VOCABULARY]
        assert GenerationConfig.from_pretrained(output).eos_token_id == [0, 2]

    adapter.rename(run.adapter)
    tiny.model(base, initializer_range=0.2)
    with pytest.raises(InputError, match="has changed since"):
        merge_run(run)


@pytest.mark.ranks
def test_a_runs_folder_does_not_decide_whether_code_runs(command, llama, own_code, tmp_path):
    run = runs.new_run(tmp_path, llama, model={"trust_remote_code": True}, train={"steps": 2})
    runs.train(run)
    _, witness = own_code
    (run.adapter / "words.py").write_text(
        f"import transformers\nopen({str(witness)!r}, 'w').close()\n"
        "class Words(transformers.TokenizersBackend): pass\n"
    )
    code = {"tokenizer_class": "Words", "auto_map": {"AutoTokenizer": [None, "words.Words"]}}
    cases.edit(run.adapter / "tokenizer_config.json", **code)

    assert "--trust-remote-code" in command(run.path, code=2)["errors"][0]
    assert not (witness.exists() or run.merged.exists())

    assert (
        "words.py"
        in command(run.path, "--trust-remote-code", "--output", tmp_path / "out")["files"]
    )
    assert witness.exists()
    merge_run(run)
    assert (run.merged / "words.py").exists()


def test_a_queued_merge_needs_the_flag_before_it_waits(
    command, lora, own_code, tmp_path, monkeypatch
):
    jobs = []
    monkeypatch.setattr(queued, "queue_command", lambda words, *_, **__: jobs.append(words))
    monkeypatch.setattr(queued, "check_resources", lambda _: None)  # It looks for sbatch.
    (site := tmp_path / "site.yaml").write_text("slurm: {time: 10m}\n")
    base, witness = own_code
    words = [lora, "--base", base, "--output", tmp_path / "out", "--config", site]
    assert "--trust-remote-code" in command(*words, code=2)["errors"][0]
    command(*words, "--trust-remote-code")
    assert ["--trust-remote-code" in job for job in jobs] == [True]
    assert not witness.exists()


def test_the_memory_asked_for_follows_the_largest_tensor_unless_all_is_loaded(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("launcher.merging.needs.ALWAYS_COMPARED", 0)
    shallow, deep = (tiny.model(tmp_path / str(n), num_hidden_layers=n) for n in (1, 10))
    assert memory_needed(shallow, MergeConfig()) == memory_needed(deep, MergeConfig())
    assert memory_needed(deep, MergeConfig(compare=True)) > memory_needed(
        shallow, MergeConfig(compare=True)
    )


@pytest.mark.slow
@pytest.mark.slurm
def test_a_merge_is_queued_with_the_resources_of_a_file(bases, lora, cluster, tmp_path):
    (tmp_path / "site.yaml").write_text("slurm: {time: 10m}\n")
    words = [lora, "--output", tmp_path / "out", "--weight=0.5", "--max-shard-size=60K"]
    words += ["--config", tmp_path / "site.yaml", "--wait", "--json"]
    result = json.loads(cluster.run(sys.executable, "-m", "launcher", "merge", *words))
    assert (result["state"], result["adapters"][0]["weight"]) == ("completed", 0.5)
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    assert "Merged into" in (tmp_path / "out-logs/merge.log").read_text()


@pytest.mark.slow
@pytest.mark.slurm
def test_a_job_that_dies_is_not_blamed_for_an_earlier_error(lora, cluster, tmp_path):
    (tmp_path / "site.yaml").write_text("slurm: {time: 10m, setup: ['false']}\n")
    (tmp_path / "out-logs/submitit").mkdir(parents=True)
    (tmp_path / "out-logs/merge.log").write_text("error: long mended\n")
    words = [lora, "--output", tmp_path / "out", "--config", tmp_path / "site.yaml", "--wait"]
    command = [*cluster.on("login"), sys.executable, "-m", "launcher", "merge", *words]
    said = subprocess.run(command, capture_output=True, text=True).stderr
    assert "ended as FAILED" in said
    assert "long mended" not in said


@pytest.mark.slow
def test_a_real_model_merges_from_the_hubs_name(command, tmp_path, monkeypatch):
    monkeypatch.undo()  # In the other tests' small blocks, this would take ten minutes.
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = hub.pin(name)
    config = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    cases.make_adapter(base.path, tmp_path / "adapter", config, size=0.01)
    result = command(tmp_path / "adapter", "--base", name)
    assert (result["dtype"], result["changed"], result["warnings"]) == ("bfloat16", 210, [])
    assert base.revision in (tmp_path / "adapter-merged/README.md").read_text()
    command(tmp_path / "adapter", "--base", name, "--dtype", "float32", "--replace")
    reference = PeftModel.from_pretrained(cases.load(base.path), tmp_path / "adapter")
    largest = reference(input_ids=cases.IDS).logits.abs().max()
    assert cases.difference(cases.load(tmp_path / "adapter-merged"), reference) < 1e-4 * largest
