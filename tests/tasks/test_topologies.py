"""No task's result depends on the engine, the nodes, the micro-batches or an interruption."""

import math
import signal

import pytest
import torch

from launcher.distributed.control import Control
from launcher.stages import worker
from launcher.tasks import dpo
from launcher.training import assembly
from tests import tiny
from tests.driver import Run
from tests.matrix import slow_except
from tests.ranks import on_ranks
from tests.tasks import cases
from tests.training import runs

pytestmark = pytest.mark.ranks

TRAIN = {"steps": 5, "eval_steps": 3}


def rows(kind):
    """With more passages than a group holds, so that each step draws."""
    return cases.rows_of(kind, **({} if kind == "dpo" else {"positives": 2, "negatives": 4}))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """In one process, with each step as one micro-batch."""
    done = {}

    def of(kind, **task):
        if (key := (kind, *task.items())) not in done:
            folder, engine = tmp_path_factory.mktemp(kind), {"token_budget": 10**5}
            done[key] = cases.new_run(
                folder, kind, rows=rows(kind), task=task, train=TRAIN, engine=engine
            )
            assert runs.train(done[key])
        return done[key]

    return of


@pytest.mark.parametrize(
    ("kind", "first", "then"),
    slow_except(
        [("embedding", "zero3", "fsdp"), ("dpo", "zero3", "fsdp"), ("reranker", "fsdp", "zero3")],
        [
            (kind, *engines)
            for kind in cases.KINDS
            for engines in [("zero3", "fsdp"), ("fsdp", "zero3"), ("ddp", "zero2")]
        ],
    ),
)
def test_a_run_that_is_stopped_and_resumed_elsewhere_ends_like_one_process(
    kind, first, then, undisturbed, tmp_path
):
    # At 0.02, a random decoder's gradient norm passes 100, where float32's rounding passes 1e-4.
    task = {"temperature": 0.1} if kind == "embedding-decoder" else {}
    run = cases.new_run(tmp_path, kind, rows=rows(kind), task=task, train=TRAIN)
    assert not runs.train(run, first, 2, nodes=2, stop_after_lines=2)
    assert runs.train(run, then, 2, nodes=2, checkpointing=True)
    runs.assert_same_run(run, undisturbed(kind, **task))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zero3", "fsdp"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", cases.KINDS)
def test_half_precision_follows_float32(kind, dtype, engine, undisturbed, tmp_path, capsys):
    run = cases.new_run(tmp_path, kind, rows=rows(kind), train=TRAIN, model={"dtype": dtype})
    assert runs.train(run, engine, 2)
    assert "warning: this model" not in capsys.readouterr().out
    expected = runs.column(undisturbed(kind), "loss")
    # A temperature of 0.02 makes a cosine's rounding 50 times as large.
    step = torch.finfo(getattr(torch, dtype)).eps
    assert runs.column(run, "loss") == pytest.approx(expected, abs=50 * step)


def _gradient_beside_difference(world, run):
    """Along the step's gradient: its norm, and how fast the loss changes."""
    config, plan = run.config(), run.plan()
    data = worker.Prepared(plan.data.cache)
    loop = assembly.build(run, config, plan, data, world, Control())
    work = loop.task.work(data.train, range(7), 1)
    loop.task.module.train()
    loop.passes.backward(work, 7, 1, 1.0, 0)
    gradients = {p: p.grad.clone() for p in loop.task.module.parameters() if p.requires_grad}
    norm, losses = torch.nn.utils.get_total_norm(gradients.values()).item(), []
    for distance in (1e-3, -2e-3):
        for parameter, gradient in gradients.items():
            parameter.data += distance * gradient / norm
        losses.append(loop.passes.backward(work, 7, 1, 1.0, 0).sum().item())
    return norm, (losses[0] - losses[1]) / 2e-3


def test_both_passes_of_a_bi_encoder_have_the_same_dropout(tmp_path):
    adapter = {"lora_dropout": 0.5, "init_lora_weights": False, "r": 4, "lora_alpha": 4}
    run = cases.new_run(tmp_path, "embedding", adapter=adapter)
    ((gradient, difference),) = on_ranks(1, _gradient_beside_difference, run)
    assert gradient == pytest.approx(difference, rel=1e-2)


def _train_until_the_reference_is_first_saved(world, run):
    save = dpo.Dpo._save

    def save_and_die(self, file):
        save(self, file)
        raise KeyboardInterrupt

    dpo.PAIRS_PER_RANK, dpo.SAVE_SECONDS, dpo.Dpo._save = 3, 0, save_and_die
    with pytest.raises(KeyboardInterrupt):
        worker.train(run, world, Control())


def test_dpo_goes_on_with_a_reference_that_was_taken_in_part(undisturbed, tmp_path, capsys):
    run = cases.new_run(tmp_path, "dpo", train=TRAIN)
    on_ranks(1, _train_until_the_reference_is_first_saved, run)
    assert runs.train(run)
    assert "reference: 4/4 pairs" in capsys.readouterr().out
    runs.assert_same_run(run, undisturbed("dpo"))


def test_dpo_takes_a_lost_reference_again_from_the_untrained_model(undisturbed, tmp_path):
    run = cases.new_run(tmp_path, "dpo", train=TRAIN)
    assert not runs.train(run, stop_after_lines=2)
    (file,) = run.state.glob("start-*")
    file.unlink()
    assert runs.train(run)
    runs.assert_same_run(run, undisturbed("dpo"))
    assert runs.column(run, "eval_loss")[0] == pytest.approx(math.log(2))


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.parametrize("kind", ["embedding", "classifier", "reranker", "dpo"])
def test_on_two_slurm_nodes_zero3_and_a_killed_fsdp_end_like_one_process(kind, cluster, tmp_path):
    architecture, task = cases.KINDS[kind]
    base = cases.base(tmp_path / "base", architecture)

    def run(name, cluster=None, **sections):
        one = Run(tmp_path / name, base, cluster, steps=24, task=task, **sections)
        for split, records in zip(("train", "eval"), rows(kind), strict=True):
            tiny.write_jsonl(tmp_path / name / f"{split}.jsonl", records)
        return one

    alone, slurm = run("alone"), {"nodes": 2, "cpus_per_task": 1}
    alone.submit()
    zero = run("zero3", cluster, slurm=slurm, engine={"type": "zero3", "token_budget": 170})
    assert zero.submit("--wait")["state"] == "completed"
    engine, train = {"type": "fsdp", "token_budget": 170}, {"checkpoint_steps": 2}
    killed = run("fsdp", cluster, slurm=slurm, engine=engine, train=train)
    killed.submit()
    killed.wait_for_training(attempt=1, steps=5)
    killed.signal(1, signal.SIGKILL)
    killed.wait_for_end()
    assert len(killed.attempts()) == 2
    print(kind, *(f"{other.distance_from(alone):.1e}" for other in (zero, killed)))
    zero.assert_ends_like(alone)
    killed.assert_ends_like(alone)
