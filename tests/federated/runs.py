"""Small federations, checked as `submit` checks them, and trained on forked ranks."""

import json

import pytest
import torch

from launcher.checks.plan import check
from launcher.config.schema import Config
from launcher.distributed.control import Control
from launcher.runs.folder import RunFolder
from launcher.runs.rounds import ClientRecord
from launcher.stages import worker
from tests import tiny
from tests.ranks import on_ranks
from tests.training.runs import adapter, metrics, use

CLIENTS = {"0": tiny.rows(9, seed=2), "1": tiny.rows(3, seed=3), "2": tiny.rows(6, seed=4)}
HELD_OUT = tiny.rows(5, seed=1)


def write_clients(folder, clients=CLIENTS, held_out=HELD_OUT):
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in clients.items():
        (folder / f"local_training_{name}.json").write_text(json.dumps(rows))
    if held_out:
        (folder / "global_test.json").write_text(json.dumps(held_out))
    return folder


def config_of(folder, base, clients=CLIENTS, **sections):
    """Each keyword is a section of the config, and adds to these defaults or removes them."""
    defaults = {
        "model": {"name": str(base)},
        "data": {
            "train": str(write_clients(folder / "clients", clients)),
            "cache": folder / "cache",
            "shuffle": False,
        },
        "adapter": {"r": 4, "lora_alpha": 12},
        "train": {"batch_size": 4, "learning_rate": 2e-3, "weight_decay": 0.1, "seed": 3},
        "engine": {"token_budget": 170},
        "federated": {"rounds": 2},
    }
    joined = {name: sections[name] and defaults.get(name, {}) | sections[name] for name in sections}
    if "type" in sections.get("adapter", {}):
        joined["adapter"] = sections["adapter"]
    return Config(output=folder / "run", **defaults | joined)


def new_run(folder, base, clients=CLIENTS, **sections):
    config = config_of(folder, base, clients, **sections)
    run = RunFolder(config.output)
    run.store(config, check(config).plan)
    return run


def _train_all(world, runs):
    return [worker.train(run, world, Control()) for run in runs]


def train(*runs, engine="ddp", ranks=1, **topology):
    for run in runs:
        use(run, engine)
    assert all(map(all, on_ranks(ranks, _train_all, runs, **topology)))


def client(run, number, name):
    path = run.rounds.clients(number) / name / "client.json"
    return ClientRecord.model_validate_json(path.read_bytes())


def assert_same(run, other, tolerance=1e-5):
    torch.testing.assert_close(adapter(run.adapter), adapter(other.adapter), atol=tolerance, rtol=0)
    for ours, theirs in zip(metrics(run), metrics(other), strict=True):
        for key in (ours.keys() | theirs.keys()) - {
            "seconds",
            "peak_memory",
            "tokens_per_second",
            "mfu",
        }:
            if key == "by_client":
                torch.testing.assert_close(ours[key], theirs[key], atol=1e-4, rtol=0)
                continue
            is_number = isinstance(theirs[key], float)
            assert ours[key] == (pytest.approx(theirs[key], abs=1e-4) if is_number else theirs[key])
