"""A classifier: one label for each text, several, or a number."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from launcher.artifacts.heads import ClassifierHead
from launcher.data.cache import Examples
from launcher.data.labels import LabelTargets
from launcher.models import purpose
from launcher.models.transfer import on_device
from launcher.runs.exhibits import Exhibit
from launcher.tasks.classification_spec import ClassificationSpec
from launcher.tasks.classifier import Classifier
from launcher.tasks.task import EvaluationWork, Forward, Samples, Task, TaskInputs, Work

_LOSS_OF_AN_UNKNOWN_LABEL = -math.log(1e-9)
"""An earlier model of a series may have no output for one of today's labels."""


def build(given: TaskInputs) -> Task:
    options, head = given.config.task, given.base.head
    assert isinstance(options, ClassificationSpec) and head
    purpose.train_offset(given.model)
    module = Classifier(given.model, given.dtype, given.world.device)
    return Classification(module, head, _class_weights(options, head, given.data.train))


class Classification(Task):
    batching = Classifier.batching

    def __init__(self, module: Classifier, head: ClassifierHead, weights: list[float]) -> None:
        self.module: Classifier = module
        self.head, self.weights = head, weights

    def verify(self, forward: Forward) -> list[str]:
        return []

    def count(self, examples: Examples, indices: Sequence[int]) -> float:
        if self.head.problem != "single_label":
            return len(indices)
        return math.fsum(self.weights[examples.cells(index)[0]] for index in indices)

    def work(self, examples: Examples, indices: Sequence[int], step: int) -> Work:
        targets = self._targets(examples, indices)

        def losses(logits: Tensor, places: list[int]) -> Tensor:
            own, weights = targets[places], torch.tensor(self.weights)
            return self._losses(logits, *(on_device(one, logits.device) for one in (own, weights)))

        return Work(self._samples(examples, indices), losses)

    def evaluation(self, examples: Examples) -> EvaluationWork:
        """Without class weights, so that runs with different ones compare."""
        everything, exhibit = range(len(examples)), Exhibit()
        targets = self._targets(examples, everything).double()

        def score(outputs: Tensor) -> dict[str, Tensor]:
            logits = outputs.cpu().double().view(len(examples), -1)
            loss = self._losses(logits, targets, logits.new_ones(len(self.weights)))
            if self.head.problem == "regression":
                return {"loss": loss, "mae": (logits - targets).abs()[:, 0]}
            chosen = logits > 0
            if self.head.problem == "single_label":
                chosen = functional.one_hot(logits.argmax(1), logits.shape[1]).bool()
            # The last column is for labels that the head lacks.
            lacks = torch.tensor([LabelTargets.UNKNOWN in examples.cells(i) for i in everything])
            true = torch.cat([targets.bool(), lacks[:, None]], 1)
            chosen = functional.pad(chosen, (0, 1))
            exhibit.confusion = self._confusion(true, chosen)
            return {
                "loss": loss + lacks * _LOSS_OF_AN_UNKNOWN_LABEL,
                "accuracy": (true == chosen).all(1).double(),
                "macro_f1": _macro_f1(true, chosen),
            }

        samples = self._samples(examples, everything)
        return EvaluationWork(samples, score, [1] * len(examples), exhibit=exhibit)

    def _samples(self, examples: Examples, indices: Sequence[int]) -> Samples:
        return self.module.samples_of([examples.parts(index) for index in indices])

    def _targets(self, examples: Examples, indices: Sequence[int]) -> Tensor:
        """For each example, its number, or a 0 or 1 for each label."""
        cells = [examples.cells(index) for index in indices]
        if self.head.problem == "regression":
            return torch.tensor(cells, dtype=torch.float32)
        targets = torch.zeros(len(cells), len(self.head.labels))
        for row, own in zip(targets, cells, strict=True):
            row[[one for one in own if one != LabelTargets.UNKNOWN]] = 1
        return targets

    def _losses(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        logits = outputs.view_as(targets)
        if self.head.problem == "regression":
            return (logits - targets).square()[:, 0]
        if self.head.problem == "single_label":
            return functional.cross_entropy(logits, targets, weights, reduction="none")
        return functional.binary_cross_entropy_with_logits(
            logits, targets, pos_weight=weights, reduction="none"
        ).mean(1)

    def _confusion(self, true: Tensor, chosen: Tensor) -> dict[str, dict[str, int]]:
        names = [*self.head.labels, "(another)"]
        if self.head.problem == "multi_label":
            cases = {"found": true & chosen, "missed": true & ~chosen, "false": ~true & chosen}
            counts = {case: own.sum(0).tolist() for case, own in cases.items()}
            table = {
                name: {case: counts[case][n] for case in cases} for n, name in enumerate(names)
            }
            return {name: own for name, own in table.items() if any(own.values())}
        found: dict[str, dict[str, int]] = {}
        pairs = zip(*(one.int().argmax(1).tolist() for one in (true, chosen)), strict=True)
        for (right, given), count in sorted(Counter(pairs).items()):
            found.setdefault(names[right], {})[names[given]] = count
        return found


def _macro_f1(true: Tensor, chosen: Tensor) -> Tensor:
    """The figure plus each example's influence on it (the delta method).

    Their mean is the figure, over the labels that occur or are chosen. Their spread is that of an
    estimate of it, which a paired comparison needs.
    """
    hits, mentions = (true & chosen).double(), true.double() + chosen.double()
    occurs = mentions.any(0)
    if not occurs.any():
        return hits.new_ones(len(hits))
    hits, mentions = hits[:, occurs], mentions[:, occurs]
    by_label = 2 * hits.mean(0) / mentions.mean(0)
    return (by_label + (2 * hits - by_label * mentions) / mentions.mean(0)).mean(1)


def _class_weights(
    options: ClassificationSpec, head: ClassifierHead, examples: Examples
) -> list[float]:
    if options.class_weights != "balanced":
        given = {name.casefold(): one for name, one in (options.class_weights or {}).items()}
        return [given.get(name.casefold(), 1.0) for name in head.labels]
    size = len(examples)
    counts = Counter(one for index in range(size) for one in examples.cells(index))
    each = [counts[number] for number in range(len(head.labels))]
    if head.problem == "multi_label":  # Its rows then weigh as much as those without it.
        return [(size - count) / count if 0 < count < size else 1.0 for count in each]
    return [size / (len(counts) * count) if count else 1.0 for count in each]
