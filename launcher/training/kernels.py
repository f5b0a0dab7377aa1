"""A run's kernels: whether they are compiled, and the ranks' common verdict on them."""

from importlib.util import find_spec

import torch
from torch import nn

from launcher import events
from launcher.config.schema import Config
from launcher.data.batches import total_steps
from launcher.data.cache import Examples
from launcher.distributed.control import Control
from launcher.distributed.main_rank import warn
from launcher.distributed.world import World
from launcher.engines.engine import Engine, blocks
from launcher.models.kernels import compiler
from launcher.models.kernels.admission import Admission
from launcher.models.kernels.custom import users_kernels
from launcher.models.kernels.table import fuse
from launcher.runs import compiled
from launcher.runs.folder import RunFolder
from launcher.runs.size import ModelSize
from launcher.tasks.task import Task

_REPAYS_ON_A_CPU = 10**10
"""Tokens times layers times hidden size, for one rank. See docs/kernels.md."""


def compiles(config: Config, size: ModelSize, examples: Examples, world: World) -> bool:
    """It follows from the plan alone, so every attempt of a run decides alike."""
    if config.engine.kernels != "auto" or world.device.type != "cpu":
        return bool(config.engine.kernel_names)
    rows = total_steps(config.train, len(examples)) * config.train.batch_size
    rows *= config.federated.rounds if config.federated else 1
    tokens = rows * float(examples.lengths.mean()) / world.size
    return tokens * size.layers * size.hidden >= _REPAYS_ON_A_CPU


class RunKernels:
    """All ranks make these calls, in this order."""

    def __init__(self, run: RunFolder, world: World, control: Control, compile_: bool) -> None:
        self._run, self._world = run, world
        self._maker = f"torch {torch.__version__} on {world.device.type}"
        self._failure: str | None = None
        self._admitted = False
        self._saved: list[bytes] = []
        if compile_ and world.device.type == "cuda" and not find_spec("triton"):
            compile_, self._failure = False, "Triton is not installed"
        compiler.turn(compile_, compiler.Observer(control.heartbeat, self._keep, self._failed))
        for artifacts in compiled.read(run, self._maker) if compile_ else []:
            try:
                torch.compiler.load_cache_artifacts(artifacts)
            except OSError as error:  # The node's own cache has no room, which compiling needs too.
                compiler.turn(False)
                self._failure = str(error)

    def install(self, model: nn.Module, config: Config) -> None:
        """Before the engine takes the model."""
        names, users = config.engine.kernel_names, users_kernels(config)
        self._admission = Admission([s for one in blocks(model) for s in fuse(one, names, users)])
        self._wanted = bool(names)

    def admit(self, task: Task, engine: Engine, examples: Examples) -> list[str]:
        """After the task's own probe, in whose passes they were tried. Gives those that are on."""
        if self._wanted and not self._admission.tried:
            self._one_pass(task, engine, examples)
        everyone = self._world.all_gather((self._admission.verdicts, self._failure))
        verdicts, failures = zip(*everyone, strict=True)
        names, failed = self._admission.conclude(verdicts)
        for name, why in failed.items():
            warn(
                self._world,
                f"the kernel {name} is turned off, because it does not agree with the model's own "
                f"code: {why}. The result is the same without it, but training is slower.",
            )
        self._admitted, self._failure = True, next(filter(None, failures), None)
        self._keep()
        if self._failure and names:
            warn(self._world, _not_compiled(self._failure))
        return names

    @torch.no_grad()
    def _one_pass(self, task: Task, engine: Engine, examples: Examples) -> None:
        samples = task.trial(examples, int(examples.lengths.argmin()))
        # A federation's ranks may each have an engine of their own, but all run the same sample.
        samples.run(engine.forward, [[0]], 0)

    def _keep(self) -> None:
        """Of what torch saves, only the part that is new since its last save can be loaded."""
        due = self._admitted and self._world.main and compiler.is_on()
        if due and (saved := torch.compiler.save_cache_artifacts()):
            self._saved.append(saved[0])
            compiled.write(self._run, self._maker, self._saved)

    def _failed(self, cause: str) -> None:
        if self._admitted and not self._failure:
            events.warn(_not_compiled(cause))
        self._failure = self._failure or cause


def _not_compiled(cause: str) -> str:
    return (
        f"kernels run uncompiled, because torch.compile does not work here: {cause}. The result is "
        "the same, but training is slower. It needs a C++ compiler and Python's headers on the "
        "node, and Triton for a GPU."
    )
