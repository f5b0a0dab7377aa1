"""Small run folders, the engines to train them with, and comparisons of their results."""

import json
import signal
from dataclasses import dataclass

import peft
import pytest
import torch
from safetensors.torch import load_file

from launcher.artifacts import hub
from launcher.config.engine_request import EngineRequest
from launcher.config.schema import Config
from launcher.data import cache_key, sources
from launcher.data.prepare import prepare
from launcher.distributed.control import Control
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan
from launcher.runs.size import ModelSize
from launcher.stages import worker
from launcher.version import __version__
from tests import reference, tiny
from tests.ranks import on_ranks

ROWS = tiny.rows(13)
"""In batches of 6, an epoch's last has one example, which is fewer than there are ranks."""
HELD_OUT = tiny.rows(5, seed=1)

_NOTHING_PERSISTS = {"zero_optimization": {"stage3_param_persistence_threshold": 0}}
_OFFLOAD = {"offload_parameters": True, "offload_optimizer": True}
ENGINES = {
    "ddp": EngineRequest(kind="ddp"),
    "fsdp": EngineRequest(kind="fsdp"),
    "fsdp-gathered": EngineRequest(kind="fsdp", reshard_after_forward=False),
    "fsdp-node": EngineRequest(kind="fsdp", shard_within_node=True),
    "fsdp-offload": EngineRequest(kind="fsdp", **_OFFLOAD),
    "zero1": EngineRequest(kind="deepspeed", zero_stage=1),
    "zero2": EngineRequest(kind="deepspeed", zero_stage=2),
    "zero2-offload": EngineRequest(kind="deepspeed", zero_stage=2, offload_optimizer=True),
    "zero3": EngineRequest(kind="deepspeed", deepspeed=_NOTHING_PERSISTS),
    "zero3-persistent": EngineRequest(kind="deepspeed"),
    "zero3-offload": EngineRequest(kind="deepspeed", deepspeed=_NOTHING_PERSISTS, **_OFFLOAD),
}


def new_run(folder, base, rows=ROWS, held_out=HELD_OUT, **sections):
    """Each keyword is a section of the config, and adds to these defaults."""
    folder.mkdir(parents=True, exist_ok=True)
    defaults = {
        "model": {"name": str(base), "dtype": "float32"},
        "data": {
            "train": str(tiny.write_jsonl(folder / "train.jsonl", rows)),
            "eval": str(tiny.write_jsonl(folder / "eval.jsonl", held_out)),
            "cache": folder / "cache",
            "shuffle": False,
            "train_on_eval": True,
        },
        "task": {},
        "adapter": {},
        "train": {
            "steps": 8,
            "batch_size": 6,
            "learning_rate": 2e-3,
            "warmup_steps": 2,
            "weight_decay": 0.1,
            "max_grad_norm": 2.0,
            "seed": 3,
        },
        "engine": {"token_budget": 170},
    }
    merged = {name: values | sections.get(name, {}) for name, values in defaults.items()}
    config = Config(output=folder / "run", **merged)
    model, first = hub.pin(str(base)), config.adapter.init_from
    first = first and hub.pin(first, adapter=True)
    model.head = config.task.head(config, model, sources.locate(config), first)
    plan = Plan(
        launcher_version=__version__,
        model=model,
        init_from=first,
        other_models=hub.pin_others(config),
        data=cache_key.pin(config, model, init_from=first),
        engine=ENGINES["ddp"],
        size=ModelSize(
            parameters=1, trainable=1, largest_layer=1, layers=2, hidden=32, vocabulary=1
        ),
    )
    prepare(config, model, plan.data)
    run = RunFolder(config.output)
    run.store(config, plan)
    return run


def use(run, engine, checkpointing=None):
    request = ENGINES[engine].model_copy(update={"activation_checkpointing": checkpointing})
    run.write("plan", run.plan().model_copy(update={"engine": request}))


@dataclass
class StopsAfter(Control):
    """Is signalled in the step, or the evaluation, that follows so many lines of metrics."""

    run: RunFolder | None = None
    lines: int = 0

    def heartbeat(self):
        if self.training and len(metrics(self.run)) >= self.lines:
            self.stop_signal = signal.SIGTERM


def _train(world, run, stop_after_lines):
    # Only the last rank gets the signal.
    signalled = stop_after_lines is not None and world.rank == world.size - 1
    control = StopsAfter(run=run, lines=stop_after_lines) if signalled else Control()
    return worker.train(run, world, control)


def train(run, engine="ddp", ranks=1, stop_after_lines=None, checkpointing=None, **topology):
    """Whether the run finished."""
    use(run, engine, checkpointing)
    (finished,) = set(on_ranks(ranks, _train, run, stop_after_lines, **topology))
    return finished


def metrics(run):
    return [json.loads(line) for line in run.metrics.read_text().split("\n")[:-1]]


def column(run, key):
    return [line[key] for line in metrics(run) if key in line]


def adapter(folder):
    return load_file(folder / "adapter_model.safetensors")


def by_reference(run, config=None, **options):
    config = config or peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    return reference.train(
        run.plan().model.path, ROWS, HELD_OUT, config, run.config().train, **options
    )


def assert_matches_reference(run, expected):
    assert column(run, "loss") == pytest.approx(expected.losses, abs=1e-4)
    assert column(run, "grad_norm") == pytest.approx(expected.grad_norms, rel=1e-3)
    assert column(run, "learning_rate") == pytest.approx(expected.learning_rates)
    assert column(run, "eval_loss") == pytest.approx(expected.eval_losses, abs=1e-4)
    torch.testing.assert_close(adapter(run.adapter), expected.adapter, atol=1e-4, rtol=0)


def assert_same_run(run, unbroken, tolerance=1e-5):
    def lines(one):
        measured = ("seconds", "peak_memory", "tokens_per_second", "mfu")
        return [{k: v for k, v in line.items() if k not in measured} for line in metrics(one)]

    assert lines(run) == [pytest.approx(line, abs=10 * tolerance) for line in lines(unbroken)]
    ours, theirs = adapter(run.adapter), adapter(unbroken.adapter)
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def assert_follows_reference(run, expected, dtype):
    """In half precision: as near as a few roundings allow, with the adapter kept in float32."""
    step = torch.finfo(getattr(torch, dtype)).eps
    assert column(run, "loss") == pytest.approx(expected.losses, rel=step)
    assert column(run, "grad_norm") == pytest.approx(expected.grad_norms, rel=10 * step)
    for tensor in adapter(run.adapter).values():
        assert tensor.dtype == torch.float32
        assert not torch.equal(tensor, tensor.to(getattr(torch, dtype)).float())


def in_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run.path / "tensorboard"), {"tensors": 0}).Reload()
    return [(one.step, one.tensor_proto.float_val[0]) for one in events.Tensors("train/loss")]
