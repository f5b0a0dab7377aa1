"""One model of each kind gives the same result in one process and on two sharded ranks."""

import pytest

from tests.driver import Run
from tests.families.catalog import build
from tests.matrix import slow_except

pytestmark = pytest.mark.ranks

KINDS = {
    "multimodal": ("Qwen3-VL", {}),
    "multimodal with idle layers": ("Llama 3.2 Vision", {}),
    "multimodal with shared keys": ("Gemma 4 E", {}),
    "experts": ("Qwen3-MoE", {"adapter": {"experts": True}}),
    "experts with biases": ("gpt-oss", {"adapter": {"experts": True}}),
    "hybrid": ("Qwen3.5", {}),
    "hybrid with Mamba": ("Nemotron-H", {}),
    "all at once": ("Qwen4-MoE", {"adapter": {"experts": True}}),
    "nf4": ("Qwen2.5", {}),
}
CASES = [(kind, engine) for kind in KINDS for engine in ("fsdp", "zero3")]
CASES.remove(("nf4", "zero3"))


@pytest.mark.parametrize(("kind", "engine"), slow_except([("all at once", "fsdp")], CASES))
def test_two_sharded_ranks_agree_with_one_process(kind, engine, tmp_path):
    name, sections = KINDS[kind]
    base = build(name, tmp_path / "base")
    alone, sharded = (
        Run(
            tmp_path / one, base, steps=3, engine={"type": one, "ranks_per_node": ranks}, **sections
        )
        for one, ranks in (("ddp", 1), (engine, 2))
    )
    for run in (alone, sharded):
        run.forks = True
        run.submit(*["model.quantize=nf4"] * (kind == "nf4"))
    for key in ("loss", "grad_norm", "eval_loss"):
        ours, theirs = ([one[key] for one in run.lines() if key in one] for run in (sharded, alone))
        assert ours == pytest.approx(theirs, rel=1e-5)
    sharded.assert_ends_like(alone)
