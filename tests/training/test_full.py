"""With adapter.type none, all weights are trained, and the result is a standard model folder."""

import json
import math
import os
import resource
import signal
import subprocess
import sys
import weakref

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from launcher.checks import plan
from launcher.config.engine_request import EngineRequest
from launcher.config.loading import load
from launcher.distributed.control import Control
from launcher.errors import InputError, RunError
from launcher.merging.tensors import Stored
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Strategy, Topology
from launcher.runs.size import ModelSize
from launcher.sizing import chunks, memory
from launcher.stages import claim, requests, worker
from launcher.training import assembly, model
from tests import reference, tiny
from tests.driver import ROOT, Run
from tests.matrix import slow_except
from tests.ranks import on_ranks
from tests.tasks import cases
from tests.training import runs

pytestmark = pytest.mark.ranks

NONE = {"type": "none"}
TRAIN = {"steps": 5, "learning_rate": 1e-4, "warmup_steps": 0}


def new_run(folder, base, train=None, **sections):
    return runs.new_run(folder, base, adapter=NONE, train=TRAIN | (train or {}), **sections)


def weights(folder):
    return {k: v for file in folder.glob("model*.safetensors") for k, v in load_file(file).items()}


def assert_same_weights(ours, theirs, tolerance=1e-5):
    assert ours.keys() == theirs.keys()
    # A bias on BERT's keys cancels in the softmax, so Adam follows its gradient's rounding error.
    keys = [key for key in ours if not key.endswith("attention.self.key.bias")]
    ours, theirs = ({key: side[key] for key in keys} for side in (ours, theirs))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
    print(f"weights differ by {max((ours[key] - theirs[key]).abs().max() for key in keys):.1e}")


def assert_same_run(run, other):
    for key in ("step", "loss", "grad_norm", "eval_loss"):
        assert runs.column(run, key) == pytest.approx(runs.column(other, key), abs=1e-4, rel=1e-5)
    assert_same_weights(weights(run.model), weights(other.model))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """In one process, with each step as one micro-batch."""
    done = {}

    def of(kind):
        if kind not in done:
            done[kind] = of_kind(tmp_path_factory.mktemp(kind), kind, token_budget=10**5)
            assert runs.train(done[kind])
        return done[kind]

    return of


def of_kind(folder, kind, token_budget=170, **sections):
    sections["engine"] = {"token_budget": token_budget}
    if kind == "sft":
        return new_run(folder, tiny.model(folder / "base", tie_word_embeddings=True), **sections)
    return cases.new_run(folder, kind, adapter=NONE, train=TRAIN, **sections)


def by_trainer(run, folder):
    """Its log, the clipped gradients of its first step, and the folder that it saves."""
    base, settings, gradients = run.plan().model.path, run.config().train, {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)

    class FirstGradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.global_step == 0:
                gradients.update({k: one.grad.clone() for k, one in model.named_parameters()})

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=settings.batch_size,
        max_steps=settings.steps,
        learning_rate=settings.learning_rate,
        lr_scheduler_type=settings.schedule,
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        remove_unused_columns=False,
        use_cpu=True,
        disable_tqdm=True,
    )
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    trainer = transformers.Trainer(
        reference.base(base, **dropouts if base.name == "gpt2" else {}),
        arguments,
        train_dataset=runs.ROWS,
        data_collator=lambda rows: reference.padded(tokenizer, rows),
        callbacks=[FirstGradients()],
    )
    trainer.train()
    trainer.save_model()
    return [line for line in trainer.state.log_history if "loss" in line], gradients


@pytest.mark.parametrize(
    ("architecture", "engine", "ranks"),
    slow_except(
        [("llama", "zero3", 2), ("llama", "zero2", 2)],
        [("llama", engine, 2) for engine in runs.ENGINES if engine != "fsdp-node"]
        + [(a, e, 2) for a in ("gpt2", "gemma2", "qwen3_moe") for e in ("zero3", "fsdp")],
    ),
)
def test_loss_gradients_and_model_equal_those_of_transformers_trainer(
    architecture, engine, ranks, tmp_path
):
    # So strong a decay shows whether norms and biases are spared.
    train = {"checkpoint_steps": 1, "keep_checkpoints": 5, "weight_decay": 2.0}
    run = new_run(tmp_path, tiny.model(tmp_path / architecture, architecture), train)
    assert runs.train(run, engine, ranks)
    log, gradients = by_trainer(run, tmp_path / "trainer")
    for key in ("loss", "grad_norm"):
        theirs = [line[key] for line in log]
        assert runs.column(run, key) == pytest.approx(theirs, abs=1e-4)
        print(key, max(abs(a - b) for a, b in zip(runs.column(run, key), theirs, strict=True)))
    # After one step, Adam's first moment is a tenth of the gradient.
    ours = {k: 10 * v for k, v in weights(run.checkpoints / "step-1" / "exp_avg").items()}
    assert_same_weights(ours, gradients)
    assert_same_weights(weights(run.model), weights(tmp_path / "trainer"), 1e-4)


def in_small_pieces(world, run, stop_after_lines):
    """With many shards, and with the head called several times for one micro-batch."""
    model.SHARD_BYTES, chunks.LOGITS, chunks.LEAST_ROWS = 40_000, 1, 16
    return runs._train(world, run, stop_after_lines)


@pytest.mark.parametrize(
    ("kind", "first", "then"),
    slow_except(
        [("sft", "zero3", "fsdp"), ("classifier", "fsdp", "zero3"), ("dpo", "ddp", "zero2")],
        [
            (kind, *engines)
            for kind in ("sft", *cases.KINDS)
            for engines in [("zero3", "fsdp"), ("fsdp", "zero3"), ("ddp", "zero2")]
        ],
    ),
)
def test_a_run_that_is_stopped_and_resumed_on_other_ranks_ends_like_one_process(
    kind, first, then, undisturbed, tmp_path
):
    run = of_kind(tmp_path, kind)
    runs.use(run, first)
    assert not any(on_ranks(2, in_small_pieces, run, 2, nodes=2))
    assert run.checkpoint_steps() and not run.model.exists()
    for file in run.state.glob("start-*"):  # DPO's reference must not come from the checkpoint.
        file.unlink()
    runs.use(run, then, checkpointing=True)
    assert all(on_ranks(3, in_small_pieces, run, None))
    assert_same_run(run, undisturbed(kind))
    assert len(list(run.model.glob("model-*.safetensors"))) > 1 and not run.adapter.exists()
    if kind == "dpo":
        assert runs.column(run, "eval_loss")[0] == pytest.approx(math.log(2))


def test_the_result_alone_gives_the_loss_that_training_reported(llama, tmp_path):
    rows = [{**row, "completion": row["completion"] + "<new>"} for row in runs.HELD_OUT]
    run = new_run(tmp_path, llama, rows=rows, held_out=rows, model={"new_tokens": ["<new>"]})
    assert runs.train(run)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    trained = reference.base(run.model)
    assert len(tokenizer) == trained.config.vocab_size == tiny.VOCABULARY + 1
    assert (run.model / "generation_config.json").exists()
    loss = reference.loss(trained, tokenizer, rows)
    assert loss == pytest.approx(runs.column(run, "eval_loss")[-1], abs=1e-5)


def test_a_classifier_loads_with_its_trained_head_and_the_dropout_of_its_base(undisturbed):
    run = undisturbed("classifier")
    loaded, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        run.model, output_loading_info=True
    )
    assert not any(report.values()) and (run.model / "reranker_config.json").exists()
    assert (loaded.config.num_labels, loaded.config.hidden_dropout_prob) == (1, 0.1)
    assert not (run.model / "generation_config.json").exists()


@pytest.mark.slow
def test_a_bi_encoder_loads_in_sentence_transformers(undisturbed):
    from sentence_transformers import SentenceTransformer

    folder = undisturbed("embedding").model
    ids = transformers.AutoTokenizer.from_pretrained(folder)("red fox", return_tensors="pt")
    mean = transformers.AutoModel.from_pretrained(folder)(**ids)[0].mean(1).detach()
    found = SentenceTransformer(str(folder)).encode(["red fox"], convert_to_tensor=True)
    torch.testing.assert_close(found, mean / mean.norm())


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["sft", "classifier"])
def test_half_precision_trains_float32_weights_and_rounds_the_result_once(
    kind, dtype, engine, undisturbed, tmp_path
):
    run, half = of_kind(tmp_path, kind, model={"dtype": dtype}), getattr(torch, dtype)
    assert runs.train(run, engine, 2)
    expected = runs.column(undisturbed(kind), "loss")
    assert runs.column(run, "loss") == pytest.approx(expected, abs=10 * torch.finfo(half).eps)
    exact, result = weights(run.checkpoints / "step-5"), weights(run.model)
    assert sum(not one.equal(one.to(half).float()) for one in exact.values()) > len(exact) / 2
    assert all(result[key].dtype == half for key in result)
    assert all(result[key].equal(exact[key].to(half)) for key in result.keys() & exact.keys())


def most_held_at_once(world, run):
    """Whole tensors while saving, and layers with whole gradients between micro-batches."""
    config, pinned = run.config(), run.plan()
    data = worker.Prepared(pinned.data.cache)
    loop = assembly.build(run, config, pinned, data, world, Control())
    with loop.engine.accumulating(last=False):
        batch = loop.task.micro_batch(data.train, [[0], [1]], world.rank)
        loop.engine.backward(loop.engine.forward(batch).sum(), 1.0)
    exchanged = all(one.grad is not None for one in loop.engine.optimizer.parameters.values())
    loop.engine.step(1e-4, 1.0)
    write, alive, counts = Stored.write, weakref.WeakSet(), [0]

    def counting(self, start, tensor):
        alive.add(tensor.untyped_storage())
        counts.append(len(alive))
        write(self, start, tensor)

    Stored.write = counting
    run.metrics.touch()
    loop.checkpoints.save(worker.TrainState(step=1))
    return max(counts), exchanged


def test_no_rank_holds_all_gradients_or_more_than_one_tensor_of_a_checkpoint(llama, tmp_path):
    run = new_run(tmp_path, llama)
    runs.use(run, "fsdp")
    assert on_ranks(2, most_held_at_once, run) == [(1, True), (0, True)]


def with_a_bad_disk(world, run, trouble):
    write = Stored.write

    def failing(self, start, tensor):
        folder = self.place[0].parent.name
        if trouble == "full" and folder == "exp_avg":
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        write(self, start, tensor * 2 if folder.startswith(".model") else tensor)

    Stored.write = failing
    with pytest.raises(RunError, match="no room left" if trouble == "full" else "read back"):
        worker.train(run, world, Control())


def test_a_bad_disk_gives_no_result_and_costs_only_the_damaged_steps(undisturbed, tmp_path):
    run = of_kind(tmp_path, "sft")
    assert not runs.train(run, stop_after_lines=2)
    runs.use(run, "fsdp")
    on_ranks(2, with_a_bad_disk, run, "full")
    assert [path.name for path in run.checkpoints.iterdir()] == ["step-2"]
    on_ranks(1, with_a_bad_disk, run, "lying")
    assert not list(run.path.glob("*model*"))
    os.truncate(run.checkpoints / "step-5" / "exp_avg_sq" / "model.safetensors", 5000)
    assert runs.train(run)
    assert (run.checkpoints / "damaged-step-5").exists()
    assert_same_run(run, undisturbed("sft"))


def test_a_model_that_did_not_change_is_no_result(llama, tmp_path):
    run = new_run(tmp_path, llama, {"steps": 1, "warmup_steps": 1})
    with pytest.raises(RunError, match="did not change the model"):
        runs.train(run)
    assert not run.model.exists()


def test_the_pickled_adapter_alone_gives_plain_peft_every_gathered_tensor(llama, tmp_path):
    run = runs.new_run(tmp_path, llama, adapter={"save_bin": True}, train={"steps": 3})
    assert runs.train(run, "zero3", 2)
    expected = runs.adapter(run.adapter)
    (run.adapter / "adapter_model.safetensors").unlink()
    loaded = peft.PeftModel.from_pretrained(reference.base(llama), run.adapter)
    pickled = torch.load(run.adapter / "adapter_model.bin")
    for found in (pickled, peft.get_peft_model_state_dict(loaded)):
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert not list(run.checkpoints.rglob("*.bin"))


def loaded(folder, base, *overrides):
    run = Run(folder, base)
    run.config.write_text(run.config.read_text().replace("r: 4", "type: none"))
    return load(run.config, overrides)


@pytest.mark.parametrize(
    "setting",
    ["model.quantize=nf4", "adapter.init_from=a/b", "adapter.r=8", "adapter.save_bin=true"],
)
def test_what_needs_an_adapter_is_refused(setting, llama, tmp_path):
    with pytest.raises(InputError, match=rf"{setting.partition('=')[0]}: .*adapter.type"):
        loaded(tmp_path, llama, setting)


def test_the_checks_count_all_weights_and_say_that_nothing_is_merged(llama, tmp_path):
    config = loaded(tmp_path, llama, "merge=true").config
    report = plan.check(config)
    assert report.plan.size.trainable == sum(one.numel() for one in weights(llama).values())
    assert any("nothing to merge" in warning for warning in report.warnings)
    assert "merge" not in requests.stages(config, report.plan)


@pytest.mark.parametrize(("kind", "per_weight"), [("ddp", 16), ("fsdp", 2), ("deepspeed", 2.5)])
def test_memory_counts_float32_weights_gradients_and_moments(kind, per_weight, llama, tmp_path):
    count, config = 7 * 10**9, loaded(tmp_path, llama).config
    size = ModelSize(
        parameters=count, trainable=count, largest_layer=1, layers=1, hidden=1, vocabulary=1
    )
    choice = Strategy(
        engine=EngineRequest(kind=kind), token_budget=1, activation_checkpointing=True, reason=""
    )
    needed = memory.estimate(
        config, size, Topology(nodes=1, ranks_per_node=8, gpus=True), choice, 1
    )
    assert needed.weights + needed.training == pytest.approx(per_weight * count)


def test_a_folder_named_model_that_is_the_users_own_is_left_alone(llama, tmp_path):
    run = runs.new_run(tmp_path, llama)
    run.model.mkdir()
    assert run.result == run.adapter and run.model not in claim.entries(run)
    with pytest.raises(InputError, match="is no run's result"):
        claim.checked(loaded(tmp_path, llama), restart=True)


def from_the_command_line(folder, base, cluster=None, **sections):
    run = Run(folder, base, cluster, steps=40, **sections)
    run.config.write_text(run.config.read_text().replace("r: 4", "type: none"))
    run.adapter = lambda: {key: one.numpy() for key, one in weights(run.path / "model").items()}
    return run


@pytest.mark.slow
@pytest.mark.slurm
def test_on_two_slurm_nodes_zero3_and_a_killed_fsdp_end_like_one_process(llama, cluster, tmp_path):
    def run(name, cluster=None, train=None, **sections):
        train = {"learning_rate": 1e-4} | (train or {})
        return from_the_command_line(tmp_path / name, llama, cluster, train=train, **sections)

    alone, slurm = run("alone"), {"nodes": 2, "cpus_per_task": 1}
    alone.submit()
    zero = run("zero3", cluster, slurm=slurm, engine={"type": "zero3", "token_budget": 170})
    status = zero.submit("--wait")
    assert (status["state"], status["model"]) == ("completed", str(zero.path / "model"))
    engine, train = {"type": "fsdp", "token_budget": 170}, {"checkpoint_steps": 2}
    killed = run("fsdp", cluster, slurm=slurm, engine=engine, train=train)
    killed.submit()
    killed.wait_for_training(attempt=1, steps=5)
    killed.signal(1, signal.SIGKILL)
    killed.wait_for_end()
    assert len(killed.attempts()) == 2 and killed.attempts()[1]["from_step"] > 0
    print(*(f"{other.distance_from(alone):.1e}" for other in (zero, killed)))
    zero.assert_ends_like(alone)
    killed.assert_ends_like(alone)


@pytest.mark.slow
def test_a_series_scores_and_promotes_the_model(llama, tmp_path):
    run = from_the_command_line(tmp_path, llama)
    run.cli("retrain", run.config)
    current = RunFolder(run.path / "current")
    assert (current.model / "model.safetensors").exists() and not current.merged.exists()
    scores = json.loads(run.cli("status", current.path, "--json"))
    measured = json.loads(run.cli("evaluate", current.path, "--json"))["metrics"]
    assert measured["candidate"]["loss"] == pytest.approx(scores["eval_loss"], abs=1e-4)
    assert measured["candidate"]["loss"] < measured["base"]["loss"]


@pytest.mark.slow
def test_the_example_runs_as_it_stands_and_its_model_gets_better(tmp_path):
    run, config = RunFolder(tmp_path / "run"), ROOT / "examples" / "full" / "run.yaml"
    places = f"output={run.path}", f"data.cache={tmp_path / 'cache'}"
    subprocess.run([sys.executable, "-m", "launcher", "submit", config, *places], check=True)
    before, after = runs.column(run, "eval_loss")
    print(before, after)
    assert after < before and (run.model / "model.safetensors").exists()
