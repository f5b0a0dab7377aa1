"""GRPO's step is TRL's on the same answers, and depends on no engine, node count or stop."""

import runpy

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from launcher.models.generation import Prompt, Sampling, TextGenerator
from tests import tiny
from tests.driver import Run
from tests.matrix import slow_except
from tests.objectives import cases
from tests.tasks import peers
from tests.training import runs

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return cases.policy(tmp_path_factory.mktemp("policy"))


def trls_loss(folder, base, start, weights, groups, **options):
    """Its own rewards, advantages and loss. Only `generate` is replaced, to give our answers."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    rows, functions = cases.prompts(4), runpy.run_path(str(folder / "mine.py"))
    settings = GRPOConfig(
        str(folder / "trl"),
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []},
        **{"num_generations": 4, "per_device_train_batch_size": 16, "max_completion_length": 9},
        reward_weights=[1, 0.5],
        **options,
    )

    def by_group(function):
        def reward(completions, completion_ids, number, **others):
            found = []
            for own in (slice(start, start + 4) for start in range(0, 16, 4)):
                given = others | {"completions": completions[own], "number": number[own]}
                result = function(completion_ids=completion_ids[own], **given)
                found += result if isinstance(result, list) else _awaited(result)
            return found

        reward.__name__ = function.__name__
        return reward

    rewards = [by_group(functions[name]) for name in ("vowels", "short")]
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<|endoftext|>")
    trainer = GRPOTrainer(
        start, rewards, settings, Dataset.from_list(rows), processing_class=tokenizer
    )
    peft.set_peft_model_state_dict(start, weights)
    answers = [ids for group in groups for ids in group]
    width = max(map(len, answers))
    padded = torch.tensor([ids + [0] * (width - len(ids)) for ids in answers])
    start.generate = lambda input_ids, **_: torch.cat([input_ids, padded], 1)
    start.train()
    inputs = trainer._generate_and_score_completions([dict(r) for r in rows for _ in range(4)])
    trainer.current_gradient_accumulation_steps = 1
    return trainer.compute_loss(start, inputs), trainer._metrics["train"]


def _awaited(coroutine):
    with pytest.raises(StopIteration) as stop:
        coroutine.send(None)
    return stop.value.value


@pytest.mark.parametrize(
    ("loss", "beta", "engine"),
    slow_except(
        [("dapo", 0, "ddp"), ("dr_grpo", 0.5, "zero3")],
        [
            *((loss, beta, "ddp") for loss in ("dapo", "dr_grpo", "grpo") for beta in (0, 0.5)),
            *(("dr_grpo", 0.5, one) for one in ("zero3", "zero3-persistent", "zero2", "fsdp")),
        ],
    ),
)
def test_the_loss_and_gradient_are_trls(loss, beta, engine, base, tmp_path):
    """At step 2, where the model has left its reference, which is an adapter's."""
    start = peers.first_adapter(tmp_path / "first", peers.language_model(base), "CAUSAL_LM")
    scale = {"dapo": "group", "dr_grpo": "none", "grpo": "batch"}[loss]
    options = {"beta": beta, "temperature": 0.8, "scale_rewards": scale}
    train = {"steps": 2, "batch_size": 4, "checkpoint_steps": 1, "max_grad_norm": 0}
    train["learning_rate"] = 5e-3
    first = {"init_from": str(tmp_path / "first")}
    run = cases.grpo_run(tmp_path, base, options | {"loss": loss}, train, adapter=first)
    assert runs.train(run, engine, 1 if engine == "ddp" else 2)
    groups = [cases.sampled(tmp_path)[f"1-{row}"] for row in range(4)]
    assert len({len(ids) for group in groups for ids in group}) > 2
    weights = load_file(run.checkpoints / "step-1/adapter_model.safetensors")
    expected, figures = trls_loss(tmp_path, base, start, weights, groups, loss_type=loss, **options)
    peers.assert_step(run, start, expected, step=2, tolerance=1e-5)
    theirs = {
        **{"reward": "reward", "reward_std": "reward_std", "entropy": "entropy"},
        **{"reward_short": "rewards/short/mean", "reward_vowels_std": "rewards/vowels/std"},
        **{"answer_length": "completions/mean_length", "cut_off": "completions/clipped_ratio"},
    }
    for ours, name in theirs.items():
        assert runs.column(run, ours)[1] == pytest.approx(figures[name][-1], abs=1e-4), ours
    assert runs.column(run, "flat_groups")[1] >= 0.25
    assert runs.column(run, "logged_number")[1] == 1.5
    if beta:
        first, second = runs.column(run, "kl")
        assert (
            first < 1e-9 and second == pytest.approx(figures["kl"][-1], rel=1e-3) and second > 1e-3
        )


@pytest.mark.parametrize(
    ("first", "then", "beta"),
    slow_except(
        [("fsdp", "zero3", 0)],
        [("fsdp", "zero3", 0), ("zero3", "fsdp", 0.1), ("ddp", "zero2", 0.1), ("zero2", "ddp", 0)],
    ),
)
def test_a_run_that_is_stopped_and_resumed_elsewhere_samples_the_same(
    first, then, beta, base, tmp_path
):
    """The stop comes while one rank generates. Step 2 has one prompt, which the ranks share."""
    alone, run = (
        cases.grpo_run(tmp_path / name, base, {"beta": beta}, {"eval_steps": 3}) for name in "ab"
    )
    assert runs.train(alone)
    assert not runs.train(run, first, 2, nodes=2, stop_after_lines=3)
    assert run.checkpoint_steps() == [2]
    assert runs.train(run, then, 2, nodes=2, checkpointing=True)
    assert cases.sampled(tmp_path / "a") == cases.sampled(tmp_path / "b")
    runs.assert_same_run(run, alone)
    assert runs.column(run, "eval_loss") == [-one for one in runs.column(run, "eval_reward")]


@pytest.mark.parametrize(
    "engine", slow_except([("fsdp",)], [("fsdp",), ("zero3",), ("zero2",), ("ddp",)])
)
def test_a_step_of_flat_groups_takes_no_answer_through_the_model(engine, base, tmp_path):
    """Its gradient is zero. Two answers also leave the third rank without one."""
    run = cases.grpo_run(tmp_path, base, {"samples": 2}, {"batch_size": 1})
    assert runs.train(run, engine, 3)
    assert runs.column(run, "flat_groups")[2] == 1
    norms = runs.column(run, "grad_norm")
    assert norms[2] == 0 < max(norms)


def test_a_groups_prompt_is_read_once_and_ended_answers_leave(base, monkeypatch):
    monkeypatch.setattr("launcher.models.kv_cache._ROOM", 1)
    model = peers.language_model(base)
    generator, shapes = TextGenerator(model, [2], Sampling(1.0)), []
    prompts = [Prompt(range(5, 25 + n // 4), 9, seed=n) for n in range(8)]
    alone = [generator.generate([prompt])[0] for prompt in prompts]
    assert generator.try_out() and generator._shrinks
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    assert generator.generate(prompts) == alone
    going = [sum(len(answer) > n for answer in alone) for n in range(1, max(map(len, alone)))]
    assert shapes == [(2, 21), *((rows, 1) for rows in going)] and going[-1] < 8


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_two_preempted_nodes_sample_the_answers_of_one_process(engine, base, cluster, tmp_path):
    def run(name, cluster=None, **sections):
        task = cases.grpo_task(tmp_path / name, beta=0.05)
        one = Run(tmp_path / name, base, cluster, steps=30, task=task, **sections)
        tiny.write_jsonl(tmp_path / name / "train.jsonl", cases.prompts(9))
        tiny.write_jsonl(tmp_path / name / "eval.jsonl", cases.prompts(3, 10))
        return one

    alone = run("alone")
    alone.submit()
    slurm = {"nodes": 2, "cpus_per_task": 1}
    moved = run("moved", cluster, slurm=slurm, engine={"type": engine, "token_budget": 170})
    moved.submit()
    moved.wait_for_training(attempt=1)
    moved.preempt()
    moved.wait_for_end()
    _, second = moved.attempts()
    assert 0 < second["from_step"] < 30
    assert cases.sampled(tmp_path / "alone") == cases.sampled(tmp_path / "moved")
    print(engine, len(cases.sampled(tmp_path / "moved")), f"{moved.distance_from(alone):.1e}")
    moved.assert_ends_like(alone)
