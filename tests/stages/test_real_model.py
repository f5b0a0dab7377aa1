"""The main job on a real model and real rows."""

import pytest

from tests.driver import Run

pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.ranks]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("engine", ["zero3", "fsdp"])
def test_smollm2_learns_gsm8k_on_two_nodes_and_merges(tmp_path, cluster, real_data, engine):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    run = Run(
        tmp_path,
        MODEL,
        cluster,
        steps=4,
        adapter={"r": 16},
        train={"batch_size": 4, "learning_rate": 1e-3},
        engine={"type": engine},
        slurm={"nodes": 2, "cpus_per_task": 1},
        merge=True,
    )
    for name, source, rows in (("train", "train", 16), ("eval", "test", 6)):
        lines = (real_data / "gsm8k" / f"{source}.jsonl").read_text().splitlines(keepends=True)
        (tmp_path / f"{name}.jsonl").write_text("".join(lines[:rows]))

    # No host of the test cluster can reach the hub.
    assert run.submit("--wait")["state"] == "completed"

    before, after = (line["eval_loss"] for line in run.lines() if "eval_loss" in line)
    assert after < before
    merged = AutoModelForCausalLM.from_pretrained(run.path / "merged")
    tokenizer = AutoTokenizer.from_pretrained(run.path / "merged")
    ids = tokenizer("Ann has 3 pears and buys 4. How many has she now?", return_tensors="pt")
    with torch.no_grad():
        untuned = base(**ids).logits
        expected = PeftModel.from_pretrained(base, run.path / "adapter")(**ids).logits
        error = float((merged(**ids).logits - expected).abs().max() / expected.abs().max())
    print(f"{engine}: eval_loss {before:.4f} to {after:.4f}, logits within {error:.1e}")
    assert error <= 1e-4
    assert (untuned - expected).abs().max() / expected.abs().max() > 1e-2
