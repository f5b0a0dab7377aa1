"""A reward model: it scores a chosen answer above a rejected one (Bradley-Terry)."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from launcher.data.cache import Examples, Part
from launcher.models import purpose
from launcher.models.transfer import on_device
from launcher.tasks import ranking
from launcher.tasks.classifier import Classifier
from launcher.tasks.reward_spec import RewardSpec
from launcher.tasks.task import EvaluationWork, Forward, Task, TaskInputs, Work


def build(given: TaskInputs) -> Task:
    options = given.config.task
    assert isinstance(options, RewardSpec)
    if options.center_rewards:
        purpose.train_offset(given.model)
    return BradleyTerry(Classifier(given.model, given.dtype, given.world.device), options)


class BradleyTerry(Task):
    batching = Classifier.batching

    def __init__(self, module: Classifier, options: RewardSpec) -> None:
        self.module: Classifier = module
        self.options = options

    def verify(self, forward: Forward) -> list[str]:
        return []

    def work(self, examples: Examples, indices: Sequence[int], step: int) -> Work:
        pairs = [examples.parts(index) for index in indices]

        def losses(scores: Tensor, places: list[int]) -> Tensor:
            return self._losses(scores, [pairs[place] for place in places])

        return Work(self.module.samples_of(pairs), losses)

    def evaluation(self, examples: Examples) -> EvaluationWork:
        pairs = [examples.parts(index) for index in range(len(examples))]

        def score(scores: Tensor) -> dict[str, Tensor]:
            both = scores.view(-1, 2)
            figures = ranking.of_pairs(both[:, 0] - both[:, 1], both.abs().sum(1))
            return {"loss": self._losses(scores, pairs), **figures}

        samples = self.module.samples_of([[part] for pair in pairs for part in pair])
        return EvaluationWork(samples, score, [1] * len(examples))

    def _losses(self, scores: Tensor, pairs: Sequence[Sequence[Part]]) -> Tensor:
        chosen, rejected = scores.view(-1, 2).unbind(1)
        own = [self.options.margin if math.isnan(one.score) else one.score for one, _ in pairs]
        margins = on_device(scores.new_tensor(own, device="cpu"), scores.device)
        centring = self.options.center_rewards * (chosen + rejected).square()
        return centring - functional.logsigmoid(chosen - rejected - margins)
