"""The train stage of a federated run, once the model is loaded."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from launcher.data.cache import Prepared
from launcher.distributed.main_rank import on_main
from launcher.distributed.world import World
from launcher.events import Finished, emit
from launcher.federated.clients import clients
from launcher.federated.server import Server
from launcher.federated.store import Store
from launcher.runs import card
from launcher.runs.folder import RunFolder
from launcher.training.loop import Loop

Deliver = Callable[[Callable[[Path], None]], None]
"""Makes what the given function writes the run's result."""


def federate(run: RunFolder, data: Prepared, loop: Loop, world: World, deliver: Deliver) -> bool:
    """True once the adapter is there; False if a signal stopped the run, after it was saved."""
    config, plan = run.config(), run.plan()
    found = clients(config, plan.data, data.train)
    names = on_main(world, lambda: Store(run).client_names([client.name for client in found]))
    everyone = [replace(client, name=name) for client, name in zip(found, names, strict=True)]
    server = Server(run, config, everyone, loop, world)
    if (last := server.train()) is None:
        return False

    def finish() -> None:
        adapter, digest = run.rounds.adapter(last.round), server.store.checked_digest(last)
        companions = data.tokenizer_folder, card.of_run(run), data.stop_token_ids
        publish = server.adapter_format.publish
        deliver(lambda target: publish(adapter, digest, target, *companions))
        emit(Finished(step=last.step, path=run.adapter))

    on_main(world, finish)
    return True
