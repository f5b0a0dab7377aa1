"""A quantized release through every stage."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.driver import Run
from tests.families import catalog, quantized
from tests.matrix import slow_except

pytestmark = pytest.mark.ranks
CASES = [("Ministral 3, FP8 per tensor",), ("gpt-oss, MXFP4",), ("Llama 3, nf4",)]


@pytest.mark.parametrize("name", slow_except(CASES[:1], CASES))
def test_a_release_is_trained_merged_and_evaluated(name, tmp_path):
    release, twin = quantized.RELEASES[name](tmp_path)
    sections = {"train": {"learning_rate": 1e-2}, "evaluate": {"generate": 1}}
    run = Run(tmp_path, release, steps=4, merge=True, **sections)
    stages = {stage["name"]: stage["state"] for stage in run.submit()["stages"]}
    assert stages == dict.fromkeys(("train", "merge", "evaluate"), "completed")

    before, *_, after = (line["eval_loss"] for line in run.lines() if "eval_loss" in line)
    scores = json.loads(run.cli("evaluate", run.path, "--json"))["metrics"]
    assert after < before
    assert scores["base"]["loss"] == pytest.approx(before, abs=1e-4)
    assert scores["candidate"]["loss"] == pytest.approx(after, abs=1e-4)

    plain = peft.PeftModel.from_pretrained(catalog.released(twin), run.path / "adapter")
    merged, ids = catalog.released(run.path / "merged"), torch.arange(40)[None]
    torch.testing.assert_close(merged(ids).logits, plain(ids).logits, atol=1e-4, rtol=0)
    run.cli("merge", run.path, "--dtype=bfloat16", "--output", tmp_path / "served")
    served = load_file(tmp_path / "served/model.safetensors")
    assert {tensor.dtype for tensor in served.values()} == {torch.bfloat16}
