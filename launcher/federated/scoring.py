"""A round's held-out figures: on the global rows, and on those of each client."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean, pstdev

from launcher.config.federated import OVER_CLIENTS, FederatedConfig
from launcher.data.cache import Examples
from launcher.federated.clients import Client
from launcher.federated.local import begin_from
from launcher.federated.store import Store
from launcher.runs.metrics import POOL_SIZE
from launcher.runs.rounds import Figures, RoundRecord
from launcher.tasks.task import Stopped
from launcher.training.loop import Loop


@dataclass(frozen=True)
class RoundScorer:
    loop: Loop
    """On all ranks."""
    store: Store
    settings: FederatedConfig
    everyone: list[Client]
    higher_is_better: Mapping[str, bool]

    def add_figures(self, record: RoundRecord) -> None:
        """Raises `Stopped` on a signal."""
        clients = [one for one in self.everyone if len(one.held_out) and self._is_due(record.round)]
        if self.loop.held_out is None and not clients:
            return
        if self.settings.aggregation == "local" and record.round:
            self._score_own_adapters(record, {one.name for one in clients})
        else:
            begin_from(self.loop, self.store.weights(record, self.loop.checkpoints.adapter_format))
            record.evaluation = self._figures(self.loop.held_out, record)
            record.by_client = {one.name: self._on_own_rows(one, record) for one in clients}
        record.evaluation |= _over_clients(list(record.by_client.values()), self.higher_is_better)

    def _is_due(self, number: int) -> bool:
        every = self.settings.score_clients_every
        return number in (0, self.settings.rounds) or bool(every and number % every == 0)

    def _score_own_adapters(self, record: RoundRecord, due: set[str]) -> None:
        """The global figures are the mean over the clients."""
        start, figures = self.store.first_round().evaluation, []
        for client in self.everyone:
            own = record.own.get(client.name)
            is_new = bool(own and own.round == record.round)
            if is_new or client.name in due:
                contents = self.loop.checkpoints.adapter_format
                begin_from(self.loop, self.store.own_weights(record, client.name, contents))
            if own and is_new:
                own.evaluation = self._figures(self.loop.held_out, record)
            if client.name in due:
                record.by_client[client.name] = self._on_own_rows(client, record)
            figures.append(own.evaluation if own else start)
        names = (name for name in figures[0] if all(name in one for one in figures))
        record.evaluation = {name: fmean(one[name] for one in figures) for name in names}

    def _on_own_rows(self, client: Client, record: RoundRecord) -> Figures:
        return self._figures(self.loop.examples.subset(client.held_out), record)

    def _figures(self, examples: Examples | None, record: RoundRecord) -> Figures:
        if examples is None:
            return {}
        loop = replace(self.loop, held_out=examples)
        figures = loop.figures(record.step)
        # Many small evaluations may each be over before they hear of a signal.
        if figures is None or (loop.stopping and examples is not self.loop.held_out):
            raise Stopped
        return figures


def _over_clients(clients: list[Figures], higher_is_better: Mapping[str, bool]) -> Figures:
    """Each client counts alike, however many rows it has."""
    found: Figures = {}
    shared = (key for one in clients[:1] for key in one if all(key in own for own in clients))
    for key in (key for key in shared if key != f"eval_{POOL_SIZE}"):
        name, values = key.removeprefix("eval_"), [one[key] for one in clients]
        worst = min if higher_is_better.get(name) else max
        figures = zip(OVER_CLIENTS, (fmean(values), worst(values), pstdev(values)), strict=True)
        found |= {f"eval_{prefix}{name}": value for prefix, value in figures}
    return found
