"""Federated runs by round and by client, with the spread over their seeds."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from pydantic import BaseModel

from launcher.experiments.settings import SEED, digest
from launcher.experiments.summary import RunSummary
from launcher.runs.rounds import Figures
from launcher.stages.status import Status


class OverSeeds(BaseModel):
    mean: Figures
    std: Figures
    """The sample standard deviation. Empty for one run."""

    @classmethod
    def of(cls, runs: Sequence[Figures]) -> "OverSeeds":
        """Of the figures that all of them have."""
        shared = (key for key in runs[0] if all(key in run for run in runs))
        columns = {key: [run[key] for run in runs] for key in shared}
        return cls(
            mean={key: fmean(values) for key, values in columns.items()},
            std={key: stdev(values) for key, values in columns.items() if len(values) > 1},
        )


class Federation(BaseModel):
    """Federated runs that differ only in `train.seed`: the finished ones, or else all."""

    settings: dict[str, Any]
    paths: list[str]
    rounds: list[OverSeeds]
    """From round 0, as far as all of the runs have come."""
    clients: dict[str, OverSeeds]
    """On each client's own held-out rows."""


def federations(runs: Sequence[tuple[RunSummary, dict[str, Any]]]) -> list[Federation]:
    """Each run comes with the settings in which it differs from the others."""
    alike = defaultdict(list)
    for run, settings in runs:
        if run.status and run.status.rounds:
            others = {key: value for key, value in settings.items() if key != SEED}
            alike[digest(others)].append((run.status, others, settings.get(SEED), run.outcome))
    found = []
    for own in alike.values():
        finished = [one for one in own if one[3] == "finished"] or own
        # A copy of a run is no second sample.
        found.append(_of(list({seed: now for now, _, seed, _ in finished}.values()), own[0][1]))
    return found


def _of(seeds: list[Status], settings: dict[str, Any]) -> Federation:
    rounds = zip(*(now.rounds for now in seeds), strict=False)
    names = (name for name in seeds[0].clients if all(name in now.clients for now in seeds))
    return Federation(
        settings=settings,
        paths=[now.run for now in seeds],
        rounds=[OverSeeds.of([one.figures for one in same]) for same in rounds],
        clients={name: OverSeeds.of([now.clients[name] for now in seeds]) for name in names},
    )
