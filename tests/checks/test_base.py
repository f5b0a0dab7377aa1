"""What is known of a base's weights: its end token, edits to it, and its adapters' origin."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from launcher.artifacts import digests, files, hub
from tests import tiny
from tests.safety.commands import launch


def edited(source, target, change):
    shutil.copytree(source, target, dirs_exist_ok=True)
    weights = load_file(source / "model.safetensors")
    change(weights)
    save_file(weights, target / "model.safetensors", metadata={"format": "pt"})
    return target


def test_end_token_that_the_base_never_learnt_is_trained(project, llama):
    def unseen(weights):
        weights["lm_head.weight"] *= 5
        weights["lm_head.weight"][2:40] = weights["lm_head.weight"][2].clone()

    edited(llama, project / "base", unseen)
    tiny.write_jsonl(
        project / "train.jsonl", [{"prompt": f"{n}", "completion": "a"} for n in range(16)]
    )
    ids = torch.tensor(
        [tiny.tokenizer().encode("<|im_start|>user\n3<|im_end|>\n<|im_start|>assistant\na")]
    )

    def chance_to_stop(name, more=""):
        settings = f"output={name} model.name=base train.steps=60 train.learning_rate=1e-2"
        done = launch(project, f"submit run.yaml {settings} merge=true {more}")
        assert done.code == 0, str(done)
        assert ("never learnt" in done.out) == (not more)
        model = AutoModelForCausalLM.from_pretrained(project / name / "merged")
        return model(ids).logits[0, -1].softmax(0)[2].item()

    assert chance_to_stop("default") > 0.9
    assert chance_to_stop("frozen", "model.train_end_token=false") < 1 / 37


@pytest.fixture
def large(llama, tmp_path, monkeypatch):
    """A base whose weights count as a large file, with a function that edits one unsampled byte."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(files, "HASHED_WHOLE", 2**16)
    base = tiny.model(tmp_path / "large", vocab_size=20000)

    def edit():
        path, before = base / "model.safetensors", hub.pin(str(base)).fingerprint
        status = path.stat()
        with path.open("r+b") as file:
            file.seek(status.st_size // 64 * 9 + 20000)
            byte = file.read(1)[0]
            file.seek(-1, os.SEEK_CUR)
            file.write(bytes([byte ^ 1]))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert hub.pin(str(base)).fingerprint == before

    return base, edit


def test_any_edit_is_noticed_and_a_copy_is_none(large, tmp_path):
    base, edit = large
    pinned = hub.pin(str(base))
    (base / "model.safetensors").touch()
    assert not hub.has_changed(pinned, key="")
    assert not hub.differ(pinned, hub.pin(str(shutil.copytree(base, tmp_path / "copy"))))
    edit()
    assert hub.has_changed(pinned, key="")


def test_check_reads_no_large_weights_and_the_job_reads_them_once(
    large, project, command, monkeypatch
):
    from launcher.runs.folder import RunFolder

    base, edit = large
    read, digest = [], digests.manifest.digest
    monkeypatch.setattr(digests, "QUICK", 0)
    monkeypatch.setattr(digests.manifest, "digest", lambda path: read.append(path) or digest(path))
    settings = ["run.yaml", f"model.name={base}", "train.steps=1"]
    assert command("check", *settings)[0] == 0
    assert read.count(base / "model.safetensors") == 0
    # The ranks are processes of their own, and what they do is not in question here.
    train = "launcher.api.workflows.submit.train"
    monkeypatch.setattr(train, lambda run, *_: run.adapter.mkdir() or 1 / 0)
    command("submit", *settings)
    assert RunFolder(project / "run").plan().model.digest
    command("check", *settings)
    assert read.count(base / "model.safetensors") == 1
    (project / "run/adapter").rename(project / "run/checkpoints")
    (project / "run/checkpoints/step-1").mkdir()
    edit()
    code, _, said = command("check", *settings)
    assert code == 2 and "model.name: its weights were edited" in said


@pytest.mark.parametrize("maker", ["launcher", "peft"])
def test_adapter_of_another_base_is_refused_unless_the_user_insists(project, command, llama, maker):
    import peft

    base = shutil.copytree(llama, project / "base")
    model = AutoModelForCausalLM.from_pretrained(base)
    model.bfloat16().save_pretrained(shutil.copytree(base, project / "half"), max_shard_size="20KB")
    (project / "half/model.safetensors").unlink(missing_ok=True)
    edited(base, project / "tuned", lambda weights: [w.mul_(1.01) for w in weights.values()])
    if maker == "peft":
        peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(project / "first/adapter")
    else:
        assert launch(project, "submit run.yaml model.name=base output=first").code == 0
        shutil.rmtree(base)
    start = ["check", "run.yaml", "adapter.init_from=first/adapter"]
    assert command(*start, "model.name=half")[0] == 0
    code, _, said = command(*start, "model.name=tuned")
    assert code == 2 and f"was trained on {base}" in said
    assert command(*start, "model.name=tuned", "adapter.allow_other_base=true")[0] == 0


def test_result_that_is_worse_than_its_start_says_so_first(project):
    tiny.write_jsonl(project / "train.jsonl", [{"prompt": "a", "completion": "x" * 40}])
    tiny.write_jsonl(project / "eval.jsonl", [{"prompt": "b", "completion": "y" * 40}])
    settings = "data.eval=eval.jsonl train.steps=30 train.learning_rate=1e-2"
    settings += " adapter.modules_to_save=[lm_head]"
    assert launch(project, f"submit run.yaml {settings}").code == 0
    assert "the held-out loss rose from" in launch(project, "status run").out.splitlines()[2]
    assert json.loads(launch(project, "status run --json").out)["worse_than_start"]
