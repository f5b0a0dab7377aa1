"""One client's local round: the ordinary loop on its rows, from the global adapter."""

import copy
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from launcher import atomic, manifest
from launcher.config.federated import FederatedConfig
from launcher.distributed.main_rank import on_main
from launcher.engines.engine import Part, ProximalTerm
from launcher.errors import RunError
from launcher.federated.clients import LocalRound
from launcher.federated.factors import Factors, cut, silence
from launcher.federated.store import Store, digest
from launcher.runs.folder import RunFolder
from launcher.runs.rounds import CLIENT_RECORD, ClientRecord, RoundRecord
from launcher.training import metrics
from launcher.training.adapter import WEIGHTS, save_weights
from launcher.training.checkpoints import Checkpoints, TrainState
from launcher.training.failures import NotFinite
from launcher.training.loop import Loop
from launcher.training.schedule import learning_rate


class ClientFailed(RunError):
    """A client is not finite, and the config does not allow leaving it out."""

    @classmethod
    def of(cls, client: str, number: int, reason: str) -> "ClientFailed":
        return cls(
            f"Client {client} failed in round {number}. {reason} Or, to go on without such "
            "clients, set federated.leave_out_non_finite: true and submit again."
        )


def begin_from(loop: Loop, tensors: dict[str, Tensor]) -> None:
    """Give the model these weights, and an optimizer that remembers nothing."""
    keys = loop.checkpoints.adapter_format.keys

    def source(name: str, part: Part) -> Tensor:
        loop.control.heartbeat()
        weight = tensors[keys[name]]
        return weight if part == "weight" else torch.zeros_like(weight)

    loop.engine.restore(source, 0)


@dataclass(frozen=True)
class LocalTraining:
    loop: Loop
    """Over the rows of all clients, on the ranks that train one client together."""
    settings: FederatedConfig
    layers: list[Factors]
    store: Store
    after_step: Callable[[], object]

    def train(self, local_round: LocalRound, last: RoundRecord) -> bool:
        """Store the client's result. False if a signal came; what was done by then is saved."""
        scratch = self.store.scratch(local_round, last.lineage)
        loop = self._own_loop(local_round, scratch)
        progress = loop.checkpoints.resume(local_round.train.keep_best)
        contents = loop.checkpoints.adapter_format
        if self.settings.aggregation == "local":
            tensors = self.store.own_weights(last, local_round.client.name, contents)
        else:
            tensors = self.store.weights(last, contents)
        self._prepare(loop, local_round, tensors, fresh=not progress.step)
        del tensors
        record = ClientRecord(
            round=local_round.round,
            client=local_round.client.name,
            parent=last.lineage,
            examples=len(loop.examples),
            steps=local_round.steps,
        )
        try:
            if not loop.run(progress):
                return False
        except NotFinite as error:
            self._leave_out(record, str(error))
        on_main(loop.world, lambda: self._keep(local_round, record, loop.checkpoints, progress))
        return not loop.stopping

    def _leave_out(self, record: ClientRecord, reason: str) -> None:
        if not self.settings.leave_out_non_finite:
            # Its result is not stored, so the next submission tries it again.
            raise ClientFailed.of(record.client, record.round, reason)
        record.left_out = reason

    def _own_loop(self, local_round: LocalRound, scratch: RunFolder) -> Loop:
        loop, client = self.loop, local_round.client
        label = f"round {local_round.round}, client {client.name}"
        return replace(
            loop,
            examples=loop.examples.subset(client.train),
            held_out=loop.examples.subset(client.held_out) if local_round.train.keep_best else None,
            train=local_round.train,
            checkpoints=replace(loop.checkpoints, run=scratch),
            listeners=[
                *metrics.writers(loop.world, scratch.metrics, local_round.steps, label),
                lambda _: self.after_step(),
            ],
        )

    def _prepare(
        self, loop: Loop, local_round: LocalRound, tensors: dict[str, Tensor], fresh: bool
    ) -> None:
        if rank := self.settings.client_ranks.get(local_round.client.name):
            silence(tensors, self.layers, rank)
        if fresh:
            begin_from(loop, tensors)
        if self.settings.proximal_mu:
            keys, device = loop.checkpoints.adapter_format.keys, loop.world.device
            weights = {name: tensors[key].to(device) for name, key in keys.items()}
            loop.proximal = ProximalTerm(weights, self.settings.proximal_mu)

    def _keep(
        self,
        local_round: LocalRound,
        record: ClientRecord,
        checkpoints: Checkpoints,
        progress: TrainState,
    ) -> None:
        scratch = checkpoints.run
        with atomic.new_folder(self.store.client_folder(local_round)) as folder:
            if not record.left_out:
                step = progress.result_step(local_round.train.keep_best)
                if not checkpoints.intact(step):
                    self.store.clear_scratch(scratch)
                    raise RunError(f"Client {record.client}'s result was damaged. Submit again.")
                tensors = checkpoints.adapter_format.read(checkpoints.folder(step))
                if all(tensor.isfinite().all() for tensor in tensors.values()):
                    self._write_adapter(folder, tensors, record.client)
                    record.result_step, record.eval_loss = step, progress.eval_losses.get(step)
                    record.sha256 = digest(folder)
                    moved = learning_rate(local_round.train, step, local_round.steps) > 0
                    record.trained = moved and checkpoints.had_gradient(step)
                else:
                    self._leave_out(
                        record,
                        f"Its weights are not finite after step {step}. Lower "
                        "train.learning_rate, and submit with --restart.",
                    )
                del tensors  # NFS cannot remove a folder while a file of it is mapped.
            shutil.copyfile(scratch.metrics, RunFolder(folder).metrics)
            text = record.model_dump_json(indent=2) + "\n"
            (folder / CLIENT_RECORD).write_text(text, encoding="utf-8")
            manifest.write(folder, "client")
        self.store.clear_scratch(scratch)

    def _write_adapter(self, folder: Path, tensors: dict[str, Tensor], client: str) -> None:
        config = copy.copy(self.loop.checkpoints.adapter_format.config)
        if rank := self.settings.client_ranks.get(client):
            tensors = cut(tensors, self.layers, rank)
            # It trained at the global adapter's scale, which its own config must give too.
            share = rank / config.r
            config.lora_alpha *= math.sqrt(share) if config.use_rslora else share
            config.r = rank
        save_weights(tensors, folder / WEIGHTS)
        config.save_pretrained(str(folder))
