"""The main job from start to end, so that `--quick` sees every stage at work."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.driver import Run

pytestmark = [pytest.mark.quick, pytest.mark.ranks]


def test_two_ranks_train_an_adapter_that_is_merged_and_beats_its_base(tmp_path, llama):
    sections = {
        "train": {"learning_rate": 1e-2},
        "engine": {"type": "zero3", "ranks_per_node": 2},
        "evaluate": {"generate": 1},
    }
    run = Run(tmp_path, llama, steps=8, merge=True, **sections)
    stages = {stage["name"]: stage["state"] for stage in run.submit()["stages"]}
    assert stages == dict.fromkeys(("train", "merge", "evaluate"), "completed")

    before, *_, after = (line["eval_loss"] for line in run.lines() if "eval_loss" in line)
    scores = json.loads(run.cli("evaluate", run.path, "--json"))["metrics"]
    assert after < before
    assert scores["base"]["loss"] == pytest.approx(before, abs=1e-4)
    assert scores["candidate"]["loss"] == pytest.approx(after, abs=1e-4)

    load, ids = AutoModelForCausalLM.from_pretrained, torch.arange(tiny.VOCABULARY)[None]
    plain = peft.PeftModel.from_pretrained(load(llama), run.path / "adapter")
    merged = load(run.path / "merged")
    torch.testing.assert_close(merged(ids).logits, plain(ids).logits, atol=1e-4, rtol=0)
