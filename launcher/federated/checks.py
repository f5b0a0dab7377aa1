"""What can be known of a federation before the queue."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from launcher.config.federated import SERVER_KEYS
from launcher.config.schema import Config
from launcher.data.batches import total_steps, warmup_steps
from launcher.data.cache import Prepared
from launcher.data.client_files import names
from launcher.errors import InputError, did_you_mean
from launcher.federated.clients import (
    Client,
    all_steps,
    clients,
    local_training,
    per_round,
    settings,
)
from launcher.runs.plan import PinnedData, Plan


def expected_clients(config: Config, data: PinnedData, examples: int) -> list[Client]:
    """Of large data that is not tokenized yet, the sizes are guessed from those of the files."""
    if Prepared.exists(data.cache):
        return clients(config, data, Prepared(data.cache).train)
    own = [file for file in data.files if file.side == "train"]
    per_byte = examples / sum(file.size * file.weight for file in own)
    return [
        Client(name, np.arange(max(1, round(per_byte * file.size * file.weight))), np.arange(0))
        for name, file in zip(names([file.path for file in own]), own, strict=True)
    ]


def require_suitable(config: Config, adapter: Any, everyone: list[Client]) -> None:
    """`adapter` is PEFT's config, which alone knows the kind and rank of `adapter.init_from`."""
    federated, kind = settings(config), adapter.peft_type.value.lower()
    if federated.aggregation in ("ffa", "svd") and kind != "lora":
        raise InputError(
            f"federated.aggregation: {federated.aggregation} needs LoRA's two factors, which "
            f"{kind} adapters lack. Use fedavg."
        )
    if problems := list(_rank_problems(federated.client_ranks, adapter, everyone)):
        raise InputError(*(f"federated.client_ranks: {problem}" for problem in problems))


def _rank_problems(ranks: dict[str, int], adapter: Any, everyone: list[Client]) -> Iterator[str]:
    known = [client.name for client in everyone]
    if ranks and (adapter.rank_pattern or adapter.alpha_pattern or adapter.target_parameters):
        yield "needs one rank and scale for all layers: no patterns, and no fused experts."
    for name, rank in ranks.items():
        if name not in known:
            yield (
                f'there is no client "{name}".{did_you_mean(name, known)} '
                f"The clients are {', '.join(known[:20])}."
            )
        elif rank > adapter.r:
            yield f"client {name} has rank {rank}, above the global {adapter.r}. Raise adapter.r."


def summary(config: Config, everyone: list[Client]) -> tuple[int, str]:
    """The steps of the whole run, and a line for the plan."""
    federated, sizes = settings(config), [len(client.train) for client in everyone]
    drawn = f"{per_round(federated, len(sizes)):,} of the {len(sizes):,} clients"
    rounds = {
        "centralized": f"each as long as {drawn} would train, on the rows of all",
        "local": f"each of {drawn}, which train alone. The scores are means over their adapters, "
        "and the result is the largest client's",
    }.get(federated.aggregation, f"each of {drawn}, aggregated by {federated.aggregation}")
    return all_steps(config, everyone), (
        f"Rounds: {federated.rounds:,}, {rounds}. A client trains on {min(sizes):,} to "
        f"{max(sizes):,} examples."
    )


def plan_warnings(
    config: Config, plan: Plan, everyone: list[Client], parallel: int
) -> Iterator[str]:
    """`parallel` is how many clients can train at once."""
    federated = settings(config)
    drawn = per_round(federated, len(everyone))
    if not federated.has_server_optimizer:
        given = federated.model_dump(include={*SERVER_KEYS}, exclude_defaults=True)
        yield from (f"federated.{key}: {federated.aggregation} has no use for it." for key in given)
    if len(everyone) == 1:
        yield "data.train: one file is one client, so nothing is averaged. `partition` splits it."
    elif drawn == 1 and not federated.is_baseline:
        yield (
            f"federated.client_fraction: {federated.client_fraction} of {len(everyone)} clients is "
            "one client in a round, so nothing is averaged. Raise it."
        )
    if drawn < parallel and not federated.is_pooled:
        yield (
            f"federated.client_fraction: a round has clients for {drawn} of the {parallel} ranks. "
            "The others are idle."
        )
    smallest = min(everyone, key=lambda client: len(client.train))
    steps = total_steps(local_training(config, smallest, 1), len(smallest.train))
    if warmup_steps(config.train, steps) >= steps:
        yield (
            f"{config.train.warmup_key}: each client warms up anew in each round, and client "
            f"{smallest.name} takes only {steps} steps."
        )
    first: dict[str, str] = {}
    own = (file for file in plan.data.files if file.side == "train")
    for client, file in zip(everyone, own, strict=True):
        if (twin := first.setdefault(file.fingerprint, client.name)) != client.name:
            yield f"data.train: the files of clients {twin} and {client.name} are the same."


def stored_size(config: Config, plan: Plan) -> int:
    """The bytes of every round's adapters."""
    federated = settings(config)
    drawn = per_round(federated, sum(file.side == "train" for file in plan.data.files))
    copies = (federated.rounds * (drawn + 1) + 1) * (1 + federated.fedit_layout)
    copies += 2 * federated.rounds * federated.has_server_optimizer
    return 4 * plan.size.trainable * copies
