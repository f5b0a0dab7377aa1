"""A quantized release through every stage."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests import reference, tiny
from tests.driver import Run
from tests.families import catalog, quantized
from tests.matrix import slow_except

pytestmark = pytest.mark.ranks
HELD_OUT = tiny.rows(5, seed=1)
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
    served = reference.loss(catalog.released(run.path / "merged"), tiny.tokenizer(), HELD_OUT)
    assert scores["candidate"]["loss"] == pytest.approx(served, abs=1e-4)

    stored = {tensor.dtype for tensor in load_file(run.path / "merged/model.safetensors").values()}
    assert stored == {torch.float32 if "nf4" in name else torch.bfloat16}

    run.cli("merge", run.path, "--dtype=float32", "--output", tmp_path / "exact")
    plain = peft.PeftModel.from_pretrained(catalog.released(twin), run.path / "adapter")
    assert reference.loss(plain, tiny.tokenizer(), HELD_OUT) == pytest.approx(after, abs=1e-4)
    merged, ids = catalog.released(tmp_path / "exact"), torch.arange(40)[None]
    torch.testing.assert_close(merged(ids).logits, plain(ids).logits, atol=1e-4, rtol=0)
    exact = load_file(tmp_path / "exact/model.safetensors")
    for key, tensor in load_file(run.path / "merged/model.safetensors").items():
        assert torch.equal(tensor, exact[key].to(tensor.dtype))
