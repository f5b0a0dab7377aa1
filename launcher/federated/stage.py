"""The train stage of a federated run, once the model is loaded."""

from launcher.data.cache import Prepared
from launcher.federated.clients import clients
from launcher.federated.server import Server
from launcher.runs.folder import RunFolder
from launcher.training.loop import Loop
from launcher.training.main_rank import on_main
from launcher.training.world import World


def federate(run: RunFolder, data: Prepared, loop: Loop, world: World) -> bool:
    """True once the adapter is there; False if a signal stopped the run, after it was saved."""
    config, plan = run.config(), run.plan()
    everyone = clients(config, plan.data, data.train)
    last = Server(run, config, everyone, loop, world).train()
    if last is None:
        return False
    layout, tokenizer, stops = loop.checkpoints.layout, data.tokenizer_folder, data.stop_token_ids
    on_main(world, lambda: layout.publish(last, run.adapter, tokenizer, plan.model.path, stops))
    return True
