import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from launcher.checks import disk
from launcher.checks.plan import check
from launcher.config.loading import load
from launcher.errors import InputError
from launcher.runs.plan import Topology
from tests import tiny


def report(*overrides, **options):
    return check(load(Path("run.yaml"), overrides).config, **options)


def test_the_plan_has_the_counts_of_plain_transformers_and_peft(project, llama, command):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    overrides = ["adapter.r=4", "train.batch_size=8", "train.epochs=2"]
    code, printed, _ = command("check", "run.yaml", *overrides, "--json")
    plan = json.loads(printed)

    base = AutoModelForCausalLM.from_pretrained(llama)
    assert (code, plan["parameters"]) == (0, base.num_parameters())
    adapted = get_peft_model(base, LoraConfig(r=4, target_modules="all-linear"))
    assert plan["trainable_parameters"] == adapted.get_nb_trainable_parameters()[0]
    chats = [
        [{"role": "user", "content": a}, {"role": "assistant", "content": b}]
        for a, b in map(dict.values, tiny.rows(20))
    ]
    tokens = sum(map(len, tiny.tokenizer().apply_chat_template(chats)["input_ids"]))
    assert (plan["examples"], plan["tokens"], plan["steps"]) == (20, tokens, 6)
    assert plan["memory_per_device"].keys() == {"ddp", "fsdp", "zero3"}
    assert plan["warnings"] == []
    assert not (project / "run").exists()


def test_the_printed_example_marks_the_answer_and_stays_text(project, command):
    tiny.write_jsonl(project / "train.jsonl", [{"prompt": "[red]\x1b[2J", "completion": "Yes."}])
    _, printed, warned = command("check", "run.yaml", "train.warmup_steps=5")
    assert "[red]\\x1b[2J<|im_end|>\n<|im_start|>assistant\n[[Yes.<|im_end|>]]" in printed
    assert "command line: train.warmup_steps: " in warned


@pytest.mark.parametrize(("patience", "idle"), [(2, False), (3, True)])
def test_early_stopping_that_cannot_come_early_is_warned_of(project, command, patience, idle):
    settings = ["data.eval_size=0.25", "train.steps=4", "train.eval_steps=1"]
    code, _, warned = command("check", "run.yaml", *settings, f"train.early_stopping={patience}")
    assert code == 0 and ("cannot end this run early" in warned) == idle


def test_an_end_of_turn_token_that_nothing_else_trains_is_planned(project, llama):
    from safetensors.torch import load_file, save_file

    file = shutil.copytree(llama, project / "base") / "model.safetensors"
    weights = load_file(file)
    weights["lm_head.weight"][2] = 1.01 * weights["lm_head.weight"][-1]
    save_file(weights, file)

    planned, frozen = (
        report("model.name=base"),
        report("model.name=base", "model.train_end_token=false"),
    )
    assert (planned.plan.end_tokens, frozen.plan.end_tokens) == ([2], [])
    assert planned.plan.size.trainable == frozen.plan.size.trainable + 2 * 32
    assert not report("model.name=base", 'model.new_tokens=["<|im_end|>"]').plan.end_tokens
    assert not report("model.name=base", "adapter.modules_to_save=[lm_head]").plan.end_tokens
    assert report("model.name=base", "model.new_tokens=[<other>]").plan.end_tokens == [2]


def test_targets_of_fused_experts_are_taken_by_their_stored_names(project):
    tiny.model(project / "experts", "qwen3_moe")
    sizes = [
        report("model.name=experts", f"adapter.target_modules=[{names}]").plan.size.trainable
        for names in ("q_proj", "q_proj,gate_proj,up_proj,down_proj")
    ]
    assert sizes[0] < sizes[1]


@pytest.mark.parametrize("other", [{"num_hidden_layers": 3}, {"intermediate_size": 64}])
def test_a_first_adapter_must_fit_the_base(project, llama, other):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(llama)
    first = get_peft_model(base, LoraConfig(r=2, target_modules=["up_proj"]))
    first.save_pretrained("first")
    assert report("adapter.init_from=first").plan.size.trainable == 2 * 2 * (32 + 56)
    tiny.model(project / "other", **other)
    with pytest.raises(InputError, match=r"^adapter.init_from: .* does not fit .*up_proj"):
        report("adapter.init_from=first", "model.name=other")


def test_a_disk_without_room_for_the_checkpoints_is_refused(project, command, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**30, free=2**16))
    code, _, said = command("check", "run.yaml")
    assert code == 2
    assert "run.yaml:1: output: the run needs about" in said
    assert "64.0 KiB free" in said


@pytest.mark.parametrize(("kind", "warned"), [("ext4", True), ("nfs4", False)])
def test_a_disk_that_other_nodes_cannot_see_is_warned_of(project, monkeypatch, kind, warned):
    kinds = {"/": "lustre", f"{project}/run": kind}
    mounts = [SimpleNamespace(mountpoint=place, fstype=own) for place, own in kinds.items()]
    monkeypatch.setattr(disk.psutil, "disk_partitions", lambda all: mounts)
    warnings = report(topology=Topology(nodes=2, ranks_per_node=1, gpus=False)).warnings
    assert [f"may not see the output ({project}/run)." in w for w in warnings] == [True] * warned
    assert not report().warnings


def test_no_data_set_is_fetched_for_a_run_that_is_refused_anyway(project, monkeypatch):
    monkeypatch.setattr("launcher.data.hub.read", lambda *_: pytest.fail("it was fetched"))
    with pytest.raises(InputError, match="cannot write"):
        report("output=/proc/run", "data.train=owner/rows")
