"""After running out of memory, one retry reaches a strategy that fits."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from launcher.config.engine_file import engine_request
from launcher.distributed.control import Control
from launcher.runs import faults
from launcher.runs.plan import Topology
from launcher.runs.records import Reached
from launcher.sizing import memory, retry, strategy
from launcher.sizing.memory import GIB
from tests.checks.test_sizing import B8, B70, choose, config_of, llama

MESSAGE = (
    "OutOfMemoryError: CUDA out of memory. Tried to allocate {asked}. GPU 0 has a total capacity "
    "of {capacity} of which {free} is free. Process 7 has {others} memory in use. Including "
    "non-PyTorch memory, this process has {own} memory in use. Of the allocated memory {allocated} "
    "is allocated by PyTorch, and {cached} is reserved by PyTorch but unallocated."
)


def as_torch_writes(size):
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size > 2**power:
            return f"{size / 2**power:.2f} {unit}"
    return f"{size:.0f} bytes"


@dataclass
class Device:
    """Allocates a pass tensor by tensor. The truth is a formula of its own, with planted errors."""

    size: object
    capacity: int
    others: float
    fragments: float
    weights: float
    kept: float
    transient: float

    def run(self, lasting, choice, tokens):
        """The fault, if the memory runs out."""
        size, layers = self.size, self.size.layers
        narrow, wide = 2 * tokens * size.hidden, 2 * tokens * size.intermediate
        wide = wide * min(4096 / tokens, 1) if choice.tiled_mlp else wide
        kept = [self.kept * one for one in [narrow] * 10 + [wide] * 2]
        transient = [self.transient * one for one in [narrow] * 12 + [wide] * 5]
        recomputed = (choice.recomputed_layers or layers) * choice.activation_checkpointing
        stays = [
            sum(kept) if n >= recomputed else narrow * (n >= choice.offloaded_layers)
            for n in range(layers)
        ]
        lasting *= self.weights
        steps = [(None, 0, [lasting / 100] * 100)]
        for backward, n in [*((0, n) for n in range(layers)), (1, layers - 1), (1, 0)]:
            done = layers if backward else n
            at = Reached(tokens=tokens, held_before=round(lasting), layers=done)
            at.finished = bool(backward and not n)
            steps.append((at, lasting + sum(stays[:n]), kept + transient[: 17 if backward else 3]))
        room = self.capacity - self.others - self.fragments - GIB
        for reached, allocated, tensors in steps:
            for asked in tensors:
                if allocated + asked > room:
                    return self.fault(asked, allocated, room - allocated, reached)
                allocated += asked
        return None

    def fault(self, asked, allocated, free, reached):
        sizes = {"asked": asked, "allocated": allocated, "free": free, "others": self.others}
        sizes |= {"capacity": self.capacity, "cached": self.fragments}
        sizes["own"] = allocated + self.fragments + GIB
        text = MESSAGE.format(**{name: as_torch_writes(one) for name, one in sizes.items()})
        return faults.from_text(text).model_copy(update={"reached": reached})


def planted(seed):
    """Whether the retry fits, and whether it is the slowest way; None where there is no retry."""
    draw = random.Random(seed)
    size = draw.choice([llama(16, 2048, 8192), B8, B8, B70])
    topology = Topology(nodes=draw.choice([1, 4]), ranks_per_node=draw.choice([1, 8]), gpus=True)
    longest, capacity = draw.choice([300, 2048, 8192, 32768, 131072]), draw.choice([24, 40, 80])
    error = draw.choice([1, 1.5, 2, 3, 5, 8])
    device = Device(
        size,
        capacity * GIB,
        others=draw.choice([0, 0, 0.2, 0.5]) * capacity * GIB,
        fragments=draw.uniform(0, 0.1) * capacity * GIB,
        weights=draw.choice([1, 1, 1.2, 2]),
        kept=error * draw.uniform(0.8, 1.25),
        transient=error * draw.uniform(0.8, 1.25),
    )
    config = config_of(slurm={"gpus_per_node": topology.ranks_per_node})
    plan = SimpleNamespace(size=size, engine=engine_request(config)[0])

    def run(choice, filled=1.0):
        needed = memory.estimate(config, size, topology, choice, longest)
        tokens = memory.micro_batch_tokens(config, size, topology, choice, longest)
        return device.run(needed.weights + needed.training, choice, round(tokens * filled))

    first = strategy.choose(config, plan, topology, capacity * GIB, longest)
    least = first.model_copy(
        update={
            "engine": [*strategy.engines(config, plan, topology, 1)][-1][0],
            "token_budget": longest,
            "activation_checkpointing": True,
            "recomputed_layers": None,
            "tiled_mlp": True,
            "offloaded_layers": size.layers,
        }
    )
    if run(least) or not (fault := run(first, draw.uniform(0.6, 1))):
        return None
    second = retry.with_less_memory(config, plan, topology, first, longest, fault, None)
    assert second, seed
    again = run(second)
    if again and not fault.reached and error > 4:
        # A failure while loading says nothing of activations, which are then taken for four times
        # their estimate. The next failure does.
        second = retry.with_less_memory(config, plan, topology, second, longest, again, None)
        again = run(second)
    return not again, second.offloaded_layers == size.layers


@pytest.mark.parametrize("seeds", [100, pytest.param(1500, marks=pytest.mark.slow)])
def test_one_retry_fits_whenever_any_strategy_does(seeds):
    outcomes = {seed: outcome for seed in range(seeds) if (outcome := planted(seed))}
    slowest = sum(slowest for _, slowest in outcomes.values())
    print(f"{len(outcomes)} ran out, and {slowest} of them went on in the slowest way")
    assert len(outcomes) > seeds / 4
    assert [seed for seed, (fits, _) in outcomes.items() if not fits] == []
    assert slowest < len(outcomes) / 10


def after(failed, fault, longest=1024, gpus=1, host=None, **engine):
    config = config_of(engine=engine)
    plan = SimpleNamespace(size=B8, engine=engine_request(config)[0])
    topology = Topology(nodes=1, ranks_per_node=gpus, gpus=True)
    return retry.with_less_memory(config, plan, topology, failed, longest, fault, host)


def without_figures(tokens):
    fault = faults.from_text("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
    return fault.model_copy(update={"reached": Reached(tokens=tokens)})


def test_a_near_miss_costs_only_smaller_micro_batches():
    first = choose(B8, 1, 1, 80)
    device = Device(B8, 80 * GIB, others=35 * GIB, fragments=0, weights=1, kept=1, transient=1)
    fault = device.run(16 * GIB, first, first.token_budget)
    second = after(first, fault)
    assert (second.token_budget, second.activation_checkpointing) == (4096, False)
    assert retry.Shortage.read(fault.message).others == pytest.approx(35 * GIB, abs=GIB)


def test_without_figures_the_activations_go_to_a_quarter_of_what_was_reached():
    failed = choose(B8, 1, 1, 80, token_budget=16384, activation_checkpointing=False)
    assert 2048 <= after(failed, without_figures(16384)).token_budget <= 4096
    alone = after(failed, without_figures(1024))
    assert (alone.token_budget, alone.activation_checkpointing) == (1024, True)
    assert not after(failed, without_figures(1024), activation_checkpointing=False)


def test_a_retry_offloads_no_more_than_the_job_has_memory_for():
    failed = choose(B8, 1, 1, 140, longest=131072)
    fault = without_figures(131072)
    free, bound = (after(failed, fault, 131072, host=host) for host in (None, 32 * GIB))
    assert free.offloaded_layers > 32 * strategy.USABLE > bound.offloaded_layers > 0


def test_where_the_weights_fill_the_memory_auto_goes_on_to_shard_them():
    failed, fault = choose(B8, 1, 4, 80, token_budget=1024), without_figures(1024)
    failed.activation_checkpointing, settings = True, {"gpus": 4, "offload_activations": False}
    sharded = after(failed, fault, **settings)
    assert strategy.engine_name(sharded.engine) == "fsdp within each node"
    assert not after(sharded, fault, **settings)
    assert not after(failed, fault, type="ddp", **settings)

    config, topology = config_of(), Topology(nodes=1, ranks_per_node=4, gpus=True)
    plan = SimpleNamespace(size=B8, engine=engine_request(config)[0])
    told = Control(1024, True, "fsdp within each node")
    assert strategy.repeated(config, plan, topology, failed, told).engine == sharded.engine
