"""The clients' examples, who takes part in a round, and how each trains. No torch is needed."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from launcher.config.federated import FederatedConfig
from launcher.config.schema import Config, TrainConfig
from launcher.data.batches import total_steps
from launcher.data.cache import Examples, row_ends
from launcher.data.client_files import names
from launcher.data.mixing import up_to
from launcher.errors import InputError
from launcher.runs.plan import PinnedData
from launcher.training.schedule import learning_rate

POOLED = "all"
"""The one client of the centralized baseline."""


@dataclass(frozen=True)
class Client:
    name: str
    train: NDArray[np.int64]
    """Positions among the run's training examples."""
    held_out: NDArray[np.int64]


@dataclass(frozen=True)
class LocalRound:
    """One client in one round."""

    round: int
    client: Client
    train: TrainConfig
    steps: int
    steps_before: int
    """Of all earlier local rounds, in the order in which a single process takes them."""


def settings(config: Config) -> FederatedConfig:
    assert config.federated
    return config.federated


def clients(config: Config, data: PinnedData, examples: Examples) -> list[Client]:
    files = {number: file.path for number, file in enumerate(data.files) if file.side == "train"}
    rows, size = examples.rows, settings(config).local_eval_size
    by_file = np.argsort(rows["file"], kind="stable")
    starts = np.searchsorted(rows["file"][by_file], np.arange(len(data.files) + 1))
    found, problems = [], []
    for (number, path), name in zip(files.items(), names(list(files.values())), strict=True):
        own = by_file[starts[number] : starts[number + 1]]
        held = _held_out(rows[own], size)
        if not len(own):
            problems.append(
                f"data.train: client {name} ({path}) has no row left to train on. Its rows have no "
                "answer within data.max_length, or are held out by data.eval_size."
            )
        elif held.all():
            problems.append(
                f"federated.local_eval_size: {size} holds out all {row_ends(rows[own]).sum()} "
                f"rows of client {name} ({path}). Lower it."
            )
        found.append(Client(name, own[~held], own[held]))
    if problems:
        raise InputError(*problems)
    return found


def _held_out(rows: NDArray[np.void], size: float) -> NDArray[np.bool_]:
    """By content, so that they are the same in every round, and copies stay in one split."""
    if not size or not len(rows):
        return np.zeros(len(rows), np.bool_)
    return up_to(rows, int(size) if size >= 1 else max(1, round(size * row_ends(rows).sum())))


def per_round(federated: FederatedConfig, count: int) -> int:
    # Rounded first, or 0.29 of 100 clients would be 28.
    return max(math.floor(round(federated.client_fraction * count, 6)), 1)


def local_rounds(
    config: Config, everyone: list[Client], number: int, steps_before: int
) -> list[LocalRound]:
    """A round's local rounds, which depend on nothing but the config, the data and its number."""
    draw = np.random.RandomState([*divmod(config.train.seed, 2**32), number, len(everyone)])
    indices = draw.permutation(len(everyone))[: per_round(settings(config), len(everyone))]
    drawn, planned = [everyone[index] for index in sorted(indices)], []
    if settings(config).is_pooled:
        return [_pooled(config, everyone, drawn, number, steps_before)]
    for client in drawn:
        train = local_training(config, client, number)
        steps = total_steps(train, len(client.train))
        planned.append(LocalRound(number, client, train, steps, steps_before))
        steps_before += steps
    return planned


def _pooled(
    config: Config, everyone: list[Client], drawn: list[Client], number: int, steps_before: int
) -> LocalRound:
    """As many steps as the drawn clients would take, on the rows of all."""
    steps = sum(total_steps(local_training(config, one, number), len(one.train)) for one in drawn)
    rows, held_out = zip(*((one.train, one.held_out) for one in everyone), strict=True)
    client = Client(POOLED, np.concatenate(rows), np.concatenate(held_out))
    train = local_training(config, client, number).model_copy(update={"steps": steps})
    return LocalRound(number, client, train, steps, steps_before)


def local_training(config: Config, client: Client, number: int) -> TrainConfig:
    train, federated = config.train, settings(config)
    changes: dict[str, object] = {
        "epochs": federated.local_epochs,
        # The first round orders the rows as an ordinary run does, and each later one anew.
        "seed": (train.seed + (number - 1) * 2**40) % 2**63,
        "evals_per_epoch": None if train.eval_steps else train.evals_per_epoch or 1,
        "keep_best": federated.local_keep_best and bool(len(client.held_out)),
    }
    if federated.schedule:
        over_rounds = {"schedule": federated.schedule, "warmup_steps": 0, "warmup_ratio": 0}
        rate = learning_rate(train.model_copy(update=over_rounds), number, federated.rounds)
        changes |= {"learning_rate": rate, "schedule": "constant", "min_learning_rate": 0}
    return train.model_copy(update=changes)


def all_steps(config: Config, everyone: list[Client]) -> int:
    numbers = range(1, settings(config).rounds + 1)
    return sum(
        local_round.steps
        for number in numbers
        for local_round in local_rounds(config, everyone, number, 0)
    )
