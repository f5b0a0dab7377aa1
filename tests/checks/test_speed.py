"""What `check` says of the time that a run takes, and of steps that leave GPUs idle."""

import json
from types import SimpleNamespace

import pytest

from launcher.checks import speed
from launcher.config.engine_request import EngineRequest
from launcher.config.schema import Config
from launcher.runs.plan import Strategy, Topology
from launcher.runs.size import ModelSize
from launcher.sizing.flops import ModelFlops
from tests import tiny
from tests.checks.test_plan import report


def llama_8b(gpus=1, recomputed=False, **slurm):
    """1,000 steps of 64 rows of 1,000 tokens, at 30 GFLOPs a token."""
    config = Config(
        output="run",
        model={"name": "m"},
        data={"train": "t"},
        train={"batch_size": 64},
        slurm={"gpus_per_node": gpus, **slurm},
    )
    sizes = {"trainable": 1, "largest_layer": 1, "hidden": 1, "vocabulary": 1}
    return speed.run_time(
        config,
        ModelSize(parameters=8 * 10**9, layers=32, **sizes),
        ModelFlops(30e9, 0, {}, causal=True, mixture=False),
        SimpleNamespace(examples=64_000, tokens=64 * 10**6, trained_tokens=0, eval_examples=0),
        1000,
        Topology(nodes=1, ranks_per_node=gpus, gpus=True),
        Strategy(
            engine=EngineRequest(kind="ddp"),
            token_budget=8192,
            activation_checkpointing=recomputed,
            reason="",
        ),
    )


def test_the_estimate_follows_the_flops_the_gpus_and_recomputing():
    at_peak, one = 64e6 * 30e9 / 312e12, llama_8b(gpu_type="a100")
    assert (one.least_seconds, one.most_seconds) == pytest.approx((2 * at_peak, 5 * at_peak), 0.03)
    assert llama_8b(4, gpu_type="a100").least_seconds == pytest.approx(at_peak / 2, 0.03)
    assert llama_8b(1, True, gpu_type="a100").least_seconds == pytest.approx(3 * at_peak, 0.03)
    unnamed = llama_8b()
    assert unnamed.least_seconds == llama_8b(gpu_type="h100").least_seconds
    assert unnamed.most_seconds == one.most_seconds
    assert "slurm.gpu_type" in str(unnamed)


@pytest.mark.parametrize(
    ("limit", "said"),
    [
        ("12:00:00", "estimate is 3:30:00 to 8:40:00, on a100; that fits in slurm.time (12:00:00)"),
        ("5:00:00", "may exceed slurm.time (5:00:00): 1 to 2 jobs"),
        ("1:00:00", "exceeds slurm.time (1:00:00): 4 to 9 jobs"),
    ],
)
def test_the_estimate_is_compared_with_the_limit(limit, said):
    assert str(llama_8b(gpu_type="a100", time=limit)).endswith(said)


def test_check_shows_the_estimate(project, command):
    time = json.loads(command("check", "run.yaml", "--json")[1])["estimated_time"]
    assert 0 < time["least_seconds"] < time["most_seconds"] and time["jobs"] is None
    assert "a rough estimate is 0:00:05 to " in command("check", "run.yaml")[1]


def test_a_small_step_is_warned_of_until_either_remedy_is_taken(project):
    rows = [{"prompt": f"{n:03}" + "x" * 70, "completion": "Yes."} for n in range(200)]
    tiny.write_jsonl(project / "train.jsonl", rows)

    def warned(gpus, batch_size):
        topology = Topology(nodes=1, ranks_per_node=gpus, gpus=True)
        found = report(f"train.batch_size={batch_size}", topology=topology)
        assert found.data.tokens == 200 * 98
        return [one for one in found.warnings if "busy" in one]

    (warning,) = warned(8, 48)
    assert "about 588 tokens" in warning
    assert warning.endswith("Use a batch size of 168 or more, or 2 GPUs in place of 8.")
    assert warned(8, 168) == warned(2, 48) == []


def test_a_broken_kernel_of_the_users_is_refused(project, command):
    (project / "mine.py").write_text("import absent_package")
    code, _, said = command("check", "run.yaml", "engine.kernels=[mine.py:fast]")
    assert code == 2 and "absent_package" in said
