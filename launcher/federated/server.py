"""The rounds: draw clients, have them train, aggregate, evaluate."""

from dataclasses import replace
from itertools import count

from torch import Tensor

from launcher import atomic, manifest
from launcher.config.schema import Config
from launcher.distributed.main_rank import on_main, room_needed, warn
from launcher.distributed.world import World
from launcher.errors import RunError
from launcher.federated import clients, fedit, server_optimizer
from launcher.federated.aggregation import aggregate
from launcher.federated.clients import Client, LocalRound
from launcher.federated.factors import cut, factors_of
from launcher.federated.journal import Journal
from launcher.federated.local import ClientFailed, LocalTraining
from launcher.federated.scoring import RoundScorer
from launcher.federated.store import Store, damaged, digest
from launcher.federated.team import Team
from launcher.runs.folder import RunFolder, Setup
from launcher.runs.metrics import in_words
from launcher.runs.rounds import ClientRecord, OwnAdapter, RoundRecord, lineage
from launcher.tasks.task import Stopped
from launcher.training.adapter import OPTIMIZER, WEIGHTS, save_weights
from launcher.training.failures import no_gradient
from launcher.training.loop import Loop


class Server:
    """Every rank runs one. Rank 0's aggregates, and keeps the records."""

    def __init__(
        self, run: RunFolder, config: Config, everyone: list[Client], loop: Loop, world: World
    ) -> None:
        """If the loop's world is one rank of several, each rank trains clients of its own."""
        self.run, self.config, self.everyone = run, config, everyone
        self.loop, self.world = loop, world
        self.settings = clients.settings(config)
        self.adapter_format = loop.checkpoints.adapter_format
        self.layers = factors_of(loop.task.module, self.adapter_format.keys)
        self.store = Store(run)
        self.journal = Journal(self.store)
        self.team = Team(world, loop.control, 2 * max(config.train.hang_timeout, 1800))
        self.local = LocalTraining(loop, self.settings, self.layers, self.store, self._after_step)
        on_all, metrics = replace(loop, world=world), config.task.measured(config)
        self.scorer = RoundScorer(on_all, self.store, self.settings, everyone, metrics)

    def train(self) -> RoundRecord | None:
        """The last round, or None if a signal stopped the run."""
        last = on_main(self.world, self._resume)
        self.loop.control.training = True
        last = last or self._first_round()
        while last and last.round < self.settings.rounds:
            last = self._round(last)
        if last is None:
            return None
        on_main(self.world, self._require_progress)
        return last

    def _resume(self) -> RoundRecord | None:
        setup = self.run.read("setup", Setup)
        assert setup
        setup.steps = clients.all_steps(self.config, self.everyone)
        setup.rounds = self.settings.rounds
        drawn = clients.per_round(self.settings, len(self.everyone))
        setup.at_once = min(drawn, self.world.size // self.loop.world.size)
        self.run.write("setup", setup)
        last, records = None, self.store.intact_rounds()
        for record in records:
            if last:
                self.journal.begin_round(self._local_rounds(last), last.lineage)
            self.journal.end_round(last := record)
        self.journal.start()
        for record in records:
            self._require_allowed(record.round, record.left_out)
        if last:
            print(f"resuming after round {last.round}", flush=True)
        return last

    def _require_allowed(self, number: int, left_out: dict[str, str]) -> None:
        """An earlier submission may have had the key that this one lacks."""
        if left_out and not self.settings.leave_out_non_finite:
            client, reason = next(iter(left_out.items()))
            raise ClientFailed.of(client, number, reason)

    def _local_rounds(self, last: RoundRecord) -> list[LocalRound]:
        return clients.local_rounds(self.config, self.everyone, last.round + 1, last.step)

    def _first_round(self) -> RoundRecord | None:
        weights = self.loop.checkpoints.weights()

        def write() -> RoundRecord:
            self.store.open_round(0, origin := self.store.origin(), [])
            return self._write(0, origin, 0, weights)

        return self._close(on_main(self.world, write))

    def _round(self, last: RoundRecord) -> RoundRecord | None:
        number, local_rounds = last.round + 1, self._local_rounds(last)

        def open_round() -> list[str]:
            finished = self.store.open_round(number, last.lineage, local_rounds)
            self.journal.begin_round(local_rounds, last.lineage)
            left_out = {own.client: own.left_out for own in finished if own.left_out}
            self._require_allowed(number, left_out)
            return [own.client for own in finished]

        finished = set(on_main(self.world, open_round))
        waiting = [
            local_round for local_round in local_rounds if local_round.client.name not in finished
        ]
        if self.loop.world.size < self.world.size:
            # The longest first, so that the ranks finish at about the same time.
            lengths = self.loop.examples.lengths
            waiting.sort(
                key=lambda local_round: (
                    -local_round.steps * lengths[local_round.client.train].mean()
                )
            )
            places = iter(lambda: self.team.take(str(number)), None)
        else:
            places = count()
        try:
            for place in places:
                if place >= len(waiting) or not self.local.train(waiting[place], last):
                    break
        except ClientFailed as error:
            self.team.fail(str(error))
        self.team.meet(f"trained {number}", self._copy_metrics)
        if on_main(self.world, self.team.stop_requested):
            self._copy_metrics()
            on_main(self.world, self.team.raise_failure)
            return None
        with room_needed():
            record = self._aggregate(last, local_rounds) if self.world.main else last
        self.team.meet(f"aggregated {number}")
        return self._close(on_main(self.world, lambda: record))

    def _after_step(self) -> None:
        self.team.heartbeat()
        self._copy_metrics()

    def _copy_metrics(self) -> None:
        if self.world.main:
            self.journal.catch_up()

    def _aggregate(self, last: RoundRecord, local_rounds: list[LocalRound]) -> RoundRecord:
        self.journal.catch_up()
        everyone = [self._finished(local_round) for local_round in local_rounds]
        kept = [own for own in everyone if not own.left_out]
        number, total = last.round + 1, sum(own.examples for own in kept)
        shares = {own.client: own.examples / total for own in kept}
        tensors, error = self.store.weights(last, self.adapter_format), None
        moments, alone = self.store.moments(last), dict(last.own)
        if self.settings.aggregation == "local":
            alone |= {c.client: OwnAdapter(round=number, sha256=c.sha256 or "") for c in kept}
            tensors = self._of_the_largest(last.model_copy(update={"own": alone})) or tensors
        elif shares:
            folder, before = self.run.rounds.clients(number), tensors
            tensors, error = aggregate(
                {folder / name / WEIGHTS: share for name, share in shares.items()},
                before,
                self.layers,
                self.settings.aggregation == "svd",
                self.world.device,
                self.team.heartbeat,
                self.adapter_format.renaming,
            )
            if self.settings.has_server_optimizer:
                given = self.adapter_format.keys.values(), before, tensors, moments
                tensors, moments = server_optimizer.step(self.settings, *given)
        weights = {name: tensors[key] for name, key in self.adapter_format.keys.items()}
        step = last.step + sum(local_round.steps for local_round in local_rounds)
        record = self._write(number, last.lineage, step, weights, moments)
        record.weights, record.own = shares, alone
        record.left_out = {own.client: own.left_out for own in everyone if own.left_out}
        record.trained = any(own.trained for own in kept)
        if not self.settings.is_baseline:
            record.aggregation_error = error
            record.bytes_sent = sum(self._size(tensors, own.client) for own in [*everyone, *kept])
        if self.settings.fedit_layout:
            fedit.write_round(self.store, number, list(shares))
        return record

    def _finished(self, local_round: LocalRound) -> ClientRecord:
        self.team.heartbeat()
        folder = self.store.client_folder(local_round)
        if (own := self.store.client(local_round)) is None:
            raise RunError(f"Rank 0 cannot see {folder}. Submit again.")
        if own.left_out:
            reason = own.left_out[0].lower() + own.left_out[1:]
            warn(self.world, f"client {own.client} is left out of round {own.round}: {reason}")
        elif own.sha256 != digest(folder):
            raise damaged(folder)
        elif not own.trained:
            warn(self.world, f"no gradient moved client {own.client} in round {own.round}")
        return own

    def _of_the_largest(self, record: RoundRecord) -> dict[str, Tensor]:
        """Clients that train alone have no global adapter, so this one stands for theirs."""
        trained = [client for client in self.everyone if client.name in record.own]
        largest = max(trained, key=lambda client: len(client.train), default=None)
        return self.store.own_weights(record, largest.name, self.adapter_format) if largest else {}

    def _size(self, tensors: dict[str, Tensor], client: str) -> int:
        """The bytes of what that client trains. A frozen factor follows from the seed."""
        if rank := self.settings.client_ranks.get(client):
            tensors = cut(tensors, self.layers, rank)
        return sum(tensors[key].nbytes for key in self.adapter_format.keys.values())

    def _write(
        self,
        number: int,
        parent: str,
        step: int,
        weights: dict[str, Tensor],
        moments: dict[str, Tensor] | None = None,
    ) -> RoundRecord:
        adapter = self.run.rounds.adapter(number)
        with atomic.new_folder(adapter) as folder:
            self.adapter_format.write(folder, weights)
            if moments:
                save_weights(moments, folder / OPTIMIZER)
            own = lineage(parent, digest(folder))
            manifest.write(folder, "round")
        return RoundRecord(round=number, parent=parent, lineage=own, step=step)

    def _close(self, record: RoundRecord) -> RoundRecord | None:
        """Score the round on all ranks. It is finished once it has its record."""
        try:
            self.scorer.add_figures(record)
        except Stopped:
            return None

        def write() -> None:
            self.store.close_round(record)
            self.journal.end_round(record)
            figures = "".join(
                f"  {name} {in_words(name, value)}" for name, value in record.evaluation.items()
            )
            print(f"round {record.round}/{self.settings.rounds}{figures}", flush=True)

        on_main(self.world, write)
        return record

    def _require_progress(self) -> None:
        records = self.run.rounds.finished()
        if not any(record.weights for record in records):
            client, reason = next(iter(records[1].left_out.items()))
            raise RunError(f"Every client was left out of every round. Client {client}: {reason}")
        if not any(record.trained for record in records[1:]):
            raise no_gradient("adapter")
        first, last = (record.evaluation.get("eval_loss") for record in (records[0], records[-1]))
        if first is not None and last is not None and last >= first:
            warn(self.world, f"the held-out loss did not fall: {first:.4f} to {last:.4f}")
