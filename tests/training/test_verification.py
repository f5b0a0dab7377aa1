"""The saved weights are the trained ones, or the run fails."""

import shutil
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch.distributed.tensor import DTensor

from launcher.config.engine_request import EngineRequest
from launcher.distributed.control import Control
from launcher.engines.engine import share
from launcher.errors import RunError
from launcher.merging.tensors import Stored
from launcher.runs import faults
from launcher.stages import worker
from launcher.training import adapter, assembly
from launcher.training.checkpoints import TrainState
from launcher.training.failures import not_finite
from launcher.training.passes import Passes
from launcher.training.verification import Mismatch, checksum
from tests.federated import runs as federations
from tests.matrix import slow_except
from tests.ranks import on_ranks
from tests.training import runs

ranks, slow = pytest.mark.ranks, pytest.mark.slow

# A rank of 1 has fewer rows than there are ranks, and 32 values do not divide by three.
UNEVEN = {"r": 2, "target_modules": ["q_proj", "gate_proj"], "rank_pattern": {"q_proj": 1}}
SHORT = {"steps": 2, "warmup_steps": 0, "checkpoint_steps": 1}


def second_half_zeroed(tensor):
    spoiled = tensor.detach().clone()
    spoiled.view(-1)[spoiled.numel() // 2 :] = 0
    return spoiled


def spoiling(owner, name, spoil=second_half_zeroed):
    real = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **kwargs: spoil(real(*args, **kwargs)))


def spoiling_files(spoil, where=""):
    real = adapter.save_file

    def save(tensors, path, metadata):
        hit = path.name == adapter.WEIGHTS and where in str(path.relative_to(path.parents[3]))
        real(spoil(tensors) if hit else tensors, path, metadata)

    return patch.object(adapter, "save_file", save)


def half_of_each(tensors):
    return {key: second_half_zeroed(one) for key, one in tensors.items()}


def losing_a_shard(engine):
    """In the call by which that engine gets a whole tensor."""
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

    from launcher.engines.optimizer import Optimizer

    places = {
        "ddp": (Optimizer, "tensor"),
        "fsdp": (DTensor, "full_tensor"),
        "zero3": (DeepSpeedZeroOptimizer_Stage3, "_fp32_state_allgather"),
    }
    return spoiling(*places[engine])


def failure(world, run, match):
    with pytest.raises(RunError, match=match) as caught:
        worker.train(run, world, Control())
    assert faults.from_exception(caught.value).kind == "error", "or it would be retried"
    assert not run.result.exists()
    return str(caught.value)


def with_a_faulty_gather(world, run, engine):
    with losing_a_shard(engine):
        failure(world, run, r"not the trained ones: values \d+ to \d+ of \S+lora_A")
    assert not list(run.checkpoints.iterdir())


@ranks
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
def test_a_gather_that_loses_a_shard_fails_the_run(engine, llama, tmp_path):
    run = runs.new_run(tmp_path, llama, train=SHORT)
    runs.use(run, engine)
    on_ranks(2, with_a_faulty_gather, run, engine)


def built(world, run):
    config, plan = run.config(), run.plan()
    loop = assembly.build(run, config, plan, worker.Prepared(plan.data.cache), world, Control())
    return loop, loop.checkpoints.resume()


def gather_faults(loop, earlier, count):
    """Each spoils one tensor only: a weight or a moment."""
    read, names = loop.engine.read, list(loop.checkpoints.contents.keys)
    name, twin = [one for one in names if "gate_proj" in one and "lora_A" not in one][:2]

    def at(part, change):
        def faulty(asked, asked_part):
            whole = read(asked, asked_part).clone()
            return change(whole, part) if (asked, asked_part) == (name, part) else whole

        return patch.object(loop.engine, "read", faulty)

    def last_shard(source):
        def change(whole, part):
            own = share(whole.numel(), count - 1, count)
            whole.view(-1)[own] = source(whole, part).reshape(-1)[own]
            return whole

        return change

    def one_bit(whole, part):
        whole.view(-1).view(torch.int32)[-1] ^= 1
        return whole

    changes = {
        "zeroed": last_shard(lambda whole, _: torch.zeros_like(whole)),
        "stale": last_shard(lambda _, part: earlier[name, part]),
        "of another tensor": last_shard(lambda _, part: read(twin, part)),
        "reordered": lambda whole, _: whole.flatten().roll(whole.numel() // count).view_as(whole),
        "rows reversed": lambda whole, _: whole.flip(0),
        "lost": lambda whole, _: whole[: len(whole) // count],
        "rounded": lambda whole, _: whole.bfloat16().float(),
        "one bit": one_bit,
    }
    for kind, change in changes.items():
        for part in ("weight", "exp_avg_sq"):
            yield f"{part} {kind}", at(part, change)
    swapped = {name: twin, twin: name}
    yield "swapped", patch.object(loop.engine, "read", lambda n, p: read(swapped.get(n, n), p))


def writing_faults(full):
    if full:
        write = Stored.write
        yield "half", patch.object(Stored, "write", lambda s, n, t: write(s, n, t[: len(t) // 2]))
        return

    def swapped(tensors):
        first, second = [key for key in tensors if "gate_proj.lora_B" in key]
        return tensors | {first: tensors[second], second: tensors[first]}

    yield "half", spoiling_files(half_of_each)
    yield "keys swapped", spoiling_files(swapped)
    yield "key lost", spoiling_files(lambda tensors: dict(list(tensors.items())[1:]))


def faults_that_pass(world, run):
    loop, progress = built(world, run)
    loop._step(progress)
    keys = [(n, part) for n in loop.checkpoints.contents.keys for part in ("weight", "exp_avg_sq")]
    earlier = {key: loop.engine.read(*key).clone() for key in keys}
    loop._step(progress)
    injected = [*gather_faults(loop, earlier, world.size), *writing_faults(run.config().full)]
    for kind, fault in injected:
        try:
            with fault:
                loop.checkpoints.save(progress)
            return [kind]
        except Mismatch:
            assert not run.checkpoint_steps()
    loop.checkpoints.save(progress)
    assert run.checkpoint_steps() == [2] and len(injected) >= 18
    return []


@slow
@ranks
@pytest.mark.parametrize(
    ("engine", "kind", "dtype"),
    [(engine, kind, "float32") for engine in runs.ENGINES for kind in ("lora", "none")]
    + [(engine, "lora", "bfloat16") for engine in ("fsdp", "zero1", "zero3-offload")]
    + [(engine, "none", "float16") for engine in ("fsdp", "zero2-offload", "zero3")],
)
def test_every_kind_of_fault_is_caught_and_a_sound_save_is_not(
    engine, kind, dtype, llama, tmp_path
):
    settings = UNEVEN if kind == "lora" else {"type": "none"}
    run = runs.new_run(tmp_path, llama, adapter=settings, train=SHORT, model={"dtype": dtype})
    runs.use(run, engine)
    count, nodes = (4, 2) if engine == "fsdp-node" else (3, 1)
    assert not any(on_ranks(count, faults_that_pass, run, nodes=nodes))


def with_drifting_replicas(world, run):
    loop, progress = built(world, run)
    loop._step(progress)
    values = loop.engine.shard(next(iter(loop.checkpoints.contents.keys)), "weight").values
    if world.rank == world.size - 1:
        values.copy_(values.nextafter(values + 1))  # As another processor might have rounded.
    loop.checkpoints.save(progress)
    if world.rank == world.size - 1:
        values[0] += 1e-4
    with pytest.raises(Mismatch, match=f"drifted apart, by 1.0e-04 .* 0 and {world.size - 1}"):
        loop.checkpoints.save(TrainState(2))
    assert run.checkpoint_steps() == [1]


@ranks
@pytest.mark.parametrize(
    "engine", slow_except([("ddp",)], [("ddp",), ("fsdp-node",), ("zero1",), ("zero2",)])
)
def test_replicas_may_differ_by_rounding_and_no_more(engine, llama, tmp_path):
    run = runs.new_run(tmp_path, llama, train=SHORT)
    runs.use(run, engine)
    on_ranks(4 if engine == "fsdp-node" else 2, with_drifting_replicas, run, nodes=2)


@slow
@ranks
def test_a_tuning_that_makes_deepspeed_scramble_its_gather_fails_the_run(llama, tmp_path):
    run = runs.new_run(tmp_path, llama, train=SHORT)
    tuning = {"zero_optimization": {"round_robin_gradients": True}}
    request = EngineRequest(kind="deepspeed", zero_stage=2, deepspeed=tuning)
    run.write("plan", run.plan().model_copy(update={"engine": request}))
    on_ranks(2, failure, run, "not the trained ones")


def spoiled_after_training(world, run):
    def copy(source, target, **options):
        real(source, target, **options)
        if str(target).endswith(adapter.WEIGHTS):
            adapter.save_file(half_of_each(adapter.load_file(source)), target, {"format": "pt"})

    real = shutil.copyfile
    with patch.object(shutil, "copyfile", copy):
        failure(world, run, "the copy of .* does not match")
    with spoiling_restore():
        failure(world, run, "differ between rank 0 and the file")
    assert worker.train(run, world, Control())


@contextmanager
def spoiling_restore():
    from launcher.engines.ddp import Ddp

    real = Ddp.restore

    def restore(self, source, step):
        real(self, lambda name, part: second_half_zeroed(source(name, part)), step)

    with patch.object(Ddp, "restore", restore):
        yield


@ranks
def test_the_copy_into_the_result_and_the_restored_weights_are_verified_too(llama, tmp_path):
    run = runs.new_run(tmp_path, llama, train=SHORT)
    on_ranks(1, spoiled_after_training, run)
    last = runs.adapter(run.checkpoints / "step-2")
    torch.testing.assert_close(runs.adapter(run.adapter), last, atol=0, rtol=0)


def with_spoiled_rounds(world, run, engine):
    with losing_a_shard(engine):
        failure(world, run, "not the trained ones")
    assert not run.rounds.adapter(0).exists()
    for place in ("0/.adapter", "/checkpoints/.step", "1/clients/", "1/.adapter"):
        with spoiling_files(half_of_each, place):
            failure(world, run, "not the trained ones")
        assert not run.rounds.record(1)
    assert worker.train(run, world, Control())


@ranks
def test_the_files_of_clients_and_rounds_are_verified(llama, tmp_path):
    clients, settings = {"0": runs.ROWS[:2]}, {"federated": {"rounds": 1}}
    spoiled, sound = (federations.new_run(tmp_path / n, llama, clients, **settings) for n in "ab")
    on_ranks(1, with_spoiled_rounds, spoiled, "ddp")
    federations.train(sound)
    federations.assert_same(spoiled, sound, tolerance=0)


def without_gradients(world, all_runs):
    backward = Passes.backward

    def no_backward(self, work, examples, count, scale, seed):
        return backward(self, work, examples, float("inf"), scale, seed)

    with patch.object(Passes, "backward", no_backward):
        for run in all_runs:
            failure(world, run, "No gradient ever moved the .* but for weight decay")
            failure(world, run, "No gradient")  # Resumed at its last step.


@ranks
@pytest.mark.parametrize("engine", slow_except([("ddp",)], [("ddp",), ("fsdp",), ("zero2",)]))
def test_what_only_weight_decay_changed_is_no_result(engine, llama, tmp_path):
    first = runs.new_run(tmp_path / "first", llama, train=SHORT, adapter={"r": 4})
    assert runs.train(first)
    from_first = {"adapter": {"init_from": str(first.adapter), "r": 4, "lora_alpha": 32}}
    proximal = {"federated": {"rounds": 2, "proximal_mu": 5}}
    all_runs = [
        runs.new_run(tmp_path / "fresh", llama, train=SHORT),
        runs.new_run(tmp_path / "continued", llama, train=SHORT, **from_first),
        runs.new_run(tmp_path / "full", llama, train=SHORT, adapter={"type": "none"}),
        federations.new_run(tmp_path / "rounds", llama, {"0": runs.ROWS}, **from_first, **proximal),
    ]
    for run in all_runs:
        runs.use(run, engine)
    on_ranks(1 if engine == "ddp" else 2, without_gradients, all_runs)
    decayed, before = (runs.adapter(p) for p in (all_runs[1].checkpoints / "step-2", first.adapter))
    assert not any(decayed[key].equal(before[key]) for key in before)


def test_the_checksum_forgives_only_what_adding_zero_can_change():
    values = torch.tensor([1.0, -0.0, 1e-40, torch.nan]).repeat(2**17)
    same = torch.tensor([1.0, 0.0, 0.0, -torch.nan]).repeat(2**17)
    assert checksum(values) == checksum(same)
    same[-2] = 1e-37
    assert len({checksum(one) for one in (values, same, values.flip(0), values[:-1])}) == 4


def test_advice_on_a_nan_fits_the_run_and_its_rows_are_named_briefly():
    rows = [f"/long/way/to/data/{'ab'[n > 3]}.jsonl:{n}" for n in range(1, 17)]
    later = str(not_finite("The loss", rows, float16=False, updated=True))
    assert "rows data/a.jsonl:1, 2, 3; data/b.jsonl:4, 5 and 11 more. " in later
    assert "train.learning_rate" in later and "float16" not in later
    at_once = str(not_finite("The loss", rows, float16=True, updated=False))
    assert "model.dtype to bfloat16" in at_once and "learning_rate" not in at_once
