"""Direct preference optimization.

The reference's log-probabilities are taken once, from the model itself before it is trained. That
needs no second model, costs nothing in later epochs, and is right whatever the run starts from.
"""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from launcher import atomic, events
from launcher.data.cache import Examples
from launcher.distributed.main_rank import on_main
from launcher.errors import RunError
from launcher.models.transfer import on_device
from launcher.tasks import ranking
from launcher.tasks.dpo_spec import DpoSpec
from launcher.tasks.reference_free import ReferenceFree
from launcher.tasks.sft import LanguageTask, Sft
from launcher.tasks.task import (
    EvaluationWork,
    Needed,
    Runner,
    Samples,
    Task,
    TaskInputs,
    Work,
)

PAIRS_PER_RANK = 64
SAVE_SECONDS = 60
"""The reference is taken for that many pairs at a time, and saved this often."""
_FORMAT = b"launcher reference 1"
_SEAL = len(_FORMAT) + 16
"""The file ends with its format and a checksum."""


def build(given: TaskInputs) -> Task:
    options = given.config.task
    assert isinstance(options, DpoSpec)
    language = Sft(given.model, given.dtype, given.world.device)
    if not options.has_reference_model:
        return ReferenceFree(language, options)
    return Dpo(language, options.beta)


class Dpo(LanguageTask):
    def __init__(self, language: Sft, beta: float) -> None:
        super().__init__(language)
        self.beta = beta
        self.reference: NDArray[np.float32]
        """For each row of the cache, its answers' negative log-probabilities; NaN if not taken."""

    def start(self, runner: Runner, needed: Needed, file: Path) -> None:
        splits, world = needed(), runner.world
        self.reference = on_main(world, lambda: _read(file, splits[0][0].cached_rows))
        saved_at, size = on_main(world, time.monotonic), PAIRS_PER_RANK * world.size
        for examples, indices in splits:
            unknown = np.isnan(self.reference[examples.numbers(indices), 0])
            missing = np.array(indices, np.int64)[unknown].tolist()
            for start in range(0, len(missing), size):
                some, done = missing[start : start + size], min(start + size, len(missing))
                summed = runner.outputs(self._apart(examples, some)).view(-1, 2)
                self.reference[examples.numbers(some)] = summed.cpu().numpy()
                late = on_main(world, time.monotonic) - saved_at > SAVE_SECONDS
                if late or done == len(missing):
                    saved_at = on_main(world, lambda: self._save(file))
                    if world.main:
                        print(f"reference: {done:,}/{len(missing):,} pairs", flush=True)

    def work(self, examples: Examples, indices: Sequence[int], step: int) -> Work:
        def losses(summed: Tensor, places: list[int]) -> Tensor:
            margins = self._margins(summed, examples, [indices[place] for place in places])
            return -functional.logsigmoid(margins)

        return Work(self.language.samples_of([examples.parts(i) for i in indices]), losses)

    def evaluation(self, examples: Examples) -> EvaluationWork:
        everything = range(len(examples))

        def score(summed: Tensor) -> dict[str, Tensor]:
            margins = self._margins(summed, examples, everything)
            figures = ranking.of_pairs(margins, self.beta * summed.view(-1, 2).sum(1))
            return {"loss": -functional.logsigmoid(margins), **figures}

        return EvaluationWork(self._apart(examples, everything), score, [1] * len(examples))

    def _apart(self, examples: Examples, indices: Sequence[int]) -> Samples:
        return self.language.samples_of([[part] for i in indices for part in examples.parts(i)])

    def _margins(self, summed: Tensor, examples: Examples, indices: Sequence[int]) -> Tensor:
        reference = torch.from_numpy(self.reference[examples.numbers(indices)])
        chosen, rejected = (on_device(reference, summed.device) - summed.view(-1, 2)).unbind(1)
        return self.beta * (chosen - rejected)

    def _save(self, file: Path) -> float:
        atomic.write_bytes(file, _sealed(self.reference.tobytes()))
        return time.monotonic()


def _sealed(values: bytes) -> bytes:
    return values + _FORMAT + xxhash.xxh3_128_digest(values)


def _read(file: Path, rows: int) -> NDArray[np.float32]:
    """The model is still untrained, so whatever cannot be trusted is simply taken again."""
    unknown = np.full((rows, 2), np.nan, "<f4")
    if not file.exists():
        return unknown
    content = file.read_bytes()
    values = content[:-_SEAL]
    if content != _sealed(values):
        events.warn(f"{file} has no valid checksum, so it is computed again")
        return unknown
    if len(values) != unknown.nbytes:
        raise RunError(
            f"{file} does not hold the reference for these {rows:,} rows. Models that are "
            "compared must keep the same rows within data.max_length."
        )
    return np.frombuffer(values, "<f4").reshape(rows, 2).copy()
