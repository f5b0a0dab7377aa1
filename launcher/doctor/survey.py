"""What each node is like: `python -m launcher.doctor.survey QUESTION`.

It imports no torch, so it answers in a second. It answers on stdout, which srun carries back, so
a node that cannot see the folder is heard too.
"""

import json
import os
import platform
import re
import socket
import sys
from collections import defaultdict
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel

from launcher import atomic, locks, secrets
from launcher.cluster import gpus
from launcher.config.slurm import SlurmConfig
from launcher.distributed import network
from launcher.doctor.folder import Order, Scratch
from launcher.doctor.report import NodeFacts
from launcher.errors import NodeError, RunError
from launcher.runs.plan import Topology
from launcher.version import __version__

_OF_INTEREST = re.compile(
    r"(NCCL|RCCL|GLOO|FI|UCX|CUDA|ROCR|HIP|HSA|(PY)?TORCH)_\w+|SLURMD?_(\w*GPU\w*|TRES_BIND)"
)
_PIECE = 500
"""srun keeps the lines of different ranks apart only if they are short."""


class Question(BaseModel):
    folder: Path
    order: Order
    topology: Topology
    interface: str | None
    variables: list[str]
    """The names under `slurm.env`."""

    @property
    def arguments(self) -> list[str]:
        return ["-u", "-m", "launcher.doctor.survey", self.model_dump_json()]


def answers(output: str) -> dict[int, NodeFacts]:
    """By the node's number."""
    pieces = defaultdict(list)
    for number, piece in re.findall(r"survey of node (\d+): <(.*)>$", output, re.MULTILINE):
        pieces[int(number)].append(piece)
    found = {}
    for number in sorted(pieces):
        with suppress(ValueError):  # It was killed as it spoke.
            found[number] = NodeFacts.model_validate_json("".join(pieces[number]))
    return found


def other_lines(output: str) -> list[str]:
    return [line for line in output.splitlines() if line and "survey of node" not in line]


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _folder_problem(scratch: Scratch, number: int) -> str | None:
    try:
        if not (scratch.path.is_dir() and scratch.lock in scratch.path.iterdir()):
            return "cannot see"
        with atomic.new_folder(scratch.written / str(number)) as partial:
            atomic.write_text(partial / "name", socket.gethostname())
    except OSError as error:
        return f"cannot write and rename ({error.strerror}) in"
    return None


def _interface_problem(question: Question) -> str | None:
    slurm = SlurmConfig(interface=question.interface, env=dict.fromkeys(question.variables))
    try:
        network.choose(question.topology, slurm)
    except (NodeError, RunError) as error:
        return str(error)
    return None


def _describe(question: Question, number: int) -> NodeFacts:
    scratch, order, build = Scratch(question.folder), question.order, gpus.torch_build()
    versions = {
        "Python": platform.python_version(),
        "launcher": __version__,
        "torch": build.get("__version__"),
    }
    kinds = {"CUDA": build.get("cuda"), "ROCm": build.get("hip")}
    problem = _folder_problem(scratch, number)
    return NodeFacts(
        name=socket.gethostname(),
        python=sys.executable,
        system=platform.platform(),
        versions=versions | {package: _version(package) for package in order.packages},
        gpu_build=next((f"{kind} {version}" for kind, version in kinds.items() if version), None),
        folder_problem=problem,
        unseen=[key for key, path in order.folders.items() if not os.access(path, os.X_OK)],
        sees_lock=not problem and locks.is_held(scratch.lock),
        no_flock=None if problem else locks.why_no_flock(scratch.path),
        interfaces={name: own[0] for name, own in network.interfaces().items() if own},
        interface_problem=_interface_problem(question),
        variables=secrets.public(
            {name: v for name, v in sorted(os.environ.items()) if _OF_INTEREST.fullmatch(name)}
        ),
    )


def _answer(question: Question) -> None:
    rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    number, local_rank = divmod(rank, question.topology.ranks_per_node)
    if local_rank == 0:
        text = json.dumps(_describe(question, number).model_dump())
        for start in range(0, len(text), _PIECE):
            sys.stdout.write(f"survey of node {number}: <{text[start : start + _PIECE]}>\n")


if __name__ == "__main__":
    _answer(Question.model_validate_json(sys.argv[1]))
