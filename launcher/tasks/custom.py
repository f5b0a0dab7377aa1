"""Trains a user's task. Their code sees one example at a time, so no topology can change it."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.data import rows
from launcher.data.cache import Examples, Part, cut
from launcher.errors import InputError, RunError
from launcher.extend import Prediction
from launcher.runs.plan import PinnedData
from launcher.tasks.custom_code import KEY, UserTask
from launcher.tasks.custom_rows import CustomEncoder
from launcher.tasks.sft import LanguageTask, Sft
from launcher.tasks.task import EvaluationWork, Forward, MicroStep, Samples, Task, TaskInputs, Work
from launcher.tasks.token_loss import gradient_problem

_ROWS_TRIED = 16


def build(given: TaskInputs) -> Task:
    return Custom(Sft(given.model, given.dtype, given.world.device), UserTask.of(given.config))


class Custom(LanguageTask):
    def __init__(self, language: Sft, user: UserTask) -> None:
        super().__init__(language)
        self.user = user

    def work(self, examples: Examples, indices: Sequence[int], step: int) -> Work:
        samples = self._samples(examples, indices, _loss, 1)
        return Work(samples, lambda losses, places: losses[:, 0])

    def evaluation(self, examples: Examples) -> EvaluationWork:
        names = ["loss", *self.user.metrics]
        samples = self._samples(examples, range(len(examples)), _figures, len(names))
        return EvaluationWork(
            samples, lambda all_: dict(zip(names, all_.unbind(1), strict=True)), [1] * len(examples)
        )

    def _samples(
        self,
        examples: Examples,
        indices: Sequence[int],
        score: Callable[[UserTask, list[Prediction]], Tensor],
        width: int,
    ) -> Samples:
        """Each example gives the `width` numbers of `score`."""
        parts = [examples.parts(index) for index in indices]

        def run(forward: Forward, micro_step: MicroStep, rank: int) -> Tensor:
            batch = self.language.batch_of(parts, micro_step, rank)
            log_probs = -forward(batch, summed=False)
            if not micro_step[rank]:
                return log_probs.sum().expand(1, width)
            counts = batch.label_counts
            sequences = zip(log_probs.split(counts), batch.labels.split(counts), strict=True)
            scores = []
            for number in micro_step[rank]:
                predictions = [Prediction(*next(sequences), part.score) for part in parts[number]]
                with _on_row(examples.origin(indices[number]), RunError):
                    scores.append(score(self.user, predictions))
            return torch.stack(scores)

        return self.language.samples_with(parts, run)


def _loss(user: UserTask, predictions: list[Prediction]) -> Tensor:
    with user.plugin.running(KEY):
        loss = user.task.loss(predictions)
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        problem = f"must return a tensor of one number, but returned {found}."
        raise InputError(user.plugin.says(KEY, problem, "loss"))
    # Every rank must take the backward pass, though its own losses may be constants.
    tied = predictions[0].log_probs[:1]
    loss = loss.reshape(1).to(tied)
    return loss if loss.requires_grad else loss + 0 * tied


def _figures(user: UserTask, predictions: list[Prediction]) -> Tensor:
    """The loss, and then the metrics."""
    loss = _loss(user, predictions)
    with user.plugin.running(KEY):
        measured: Any = user.task.measure(predictions)
    if not (isinstance(measured, Mapping) and set(measured) == set(user.metrics)):
        found = list(measured) if isinstance(measured, Mapping) else type(measured).__name__
        problem = f"must return a dict with the keys of `metrics`, {[*user.metrics]}, not {found}."
        raise InputError(user.plugin.says(KEY, problem, "measure"))
    figures = []
    for name in user.metrics:
        try:
            figures.append(float(measured[name]))
        except (TypeError, ValueError, RuntimeError):
            figures.append(math.nan)
        # A loss that is not finite is reported by the caller, with better advice.
        if not math.isfinite(figures[-1]) and loss.isfinite():
            problem = f'must give one finite number as "{name}", not {repr(measured[name])[:60]}.'
            raise InputError(user.plugin.says(KEY, problem, "measure"))
    return torch.cat([loss, loss.new_tensor(figures)])


@contextmanager
def _on_row(origin: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise kind(f"{origin}: {error}") from None


def try_out(config: Config, model: PinnedModel, data: PinnedData) -> None:
    """On the first training rows, with made-up log-probabilities in place of a model's."""
    user, draw = UserTask.of(config), torch.Generator().manual_seed(0)
    leaves: list[Tensor] = []
    losses: list[Tensor] = []
    with redirect_stdout(sys.stderr), torch.enable_grad():
        for origin, parts in islice(_examples(config, model, data), _ROWS_TRIED):
            predictions = []
            for part in parts:
                labels = torch.from_numpy(part.ids[part.mask]).long()
                leaves.append(
                    (-0.01 - 5 * torch.rand(len(labels), generator=draw)).requires_grad_()
                )
                predictions.append(Prediction(leaves[-1].clone(), labels, part.score))
            with _on_row(origin, InputError):
                losses.append(_loss(user, predictions))
                if not losses[-1].isfinite():
                    problem = "is not finite, on made-up log-probabilities."
                    raise InputError(user.plugin.says(KEY, problem, "loss"))
                with torch.no_grad():
                    _figures(user, predictions)
        if losses and (wrong := gradient_problem(torch.cat(losses).sum(), leaves)):
            raise InputError(user.plugin.says(KEY, wrong, "loss"))


def _examples(
    config: Config, model: PinnedModel, data: PinnedData
) -> Iterator[tuple[str, list[Part]]]:
    encoder, file = CustomEncoder(config, model, data), data.files[0]
    for _, records in rows.transformed(config, file, limit=2**20):
        for record in records:
            one = encoder.encode(0, [record])
            if len(one.rows):
                yield f"{file.path}:{record.line}", cut(one.ids, one.trained, one.parts)
