"""Imports the config of axolotl or LLaMA-Factory, without the network."""

from pathlib import Path

from launcher.config import peers
from launcher.errors import InputError
from launcher.starter.draft import Draft
from launcher.starter.peers import axolotl, llamafactory
from launcher.starter.peers.experiment import Experiment
from launcher.starter.peers.settings import PeerConfig

_TRANSLATIONS = {"axolotl": axolotl.translate, "LLaMA-Factory": llamafactory.translate}


def imported(file: Path, gpus: int | None, folder: Path) -> Draft:
    """The same experiment, for a file in `folder`. `gpus` is how many the config was run on."""
    theirs = PeerConfig.read(file)
    peer = peers.written_for(theirs.values)
    if peer == "TRL":
        raise InputError(f"{peers.redirection(theirs.values, str(file))} It cannot be imported.")
    if not peer:
        raise InputError(
            f"{file}: is not a training config of axolotl, which has `base_model`, or of "
            "LLaMA-Factory, which has `model_name_or_path`."
        )
    run = Experiment(peer, theirs, file, folder, gpus)
    _TRANSLATIONS[peer](run)
    heading = f"Imported from {file.name}, a config for {peer}."
    return Draft(heading, run.lines(), theirs.fates(), run.notes)
