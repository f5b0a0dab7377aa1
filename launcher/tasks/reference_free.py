"""Losses on preferences that need no reference model: ORPO and SimPO.

Both compare the two answers' mean log-probabilities.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from launcher.data.cache import Examples, Part
from launcher.models.transfer import on_device
from launcher.tasks import ranking
from launcher.tasks.dpo_spec import DpoSpec
from launcher.tasks.sft import LanguageTask, Sft
from launcher.tasks.task import EvaluationWork, Forward, MicroStep, Samples, Work


class ReferenceFree(LanguageTask):
    def __init__(self, language: Sft, options: DpoSpec) -> None:
        super().__init__(language)
        self.options = options

    def work(self, examples: Examples, indices: Sequence[int], step: int) -> Work:
        samples, tokens = self._samples(examples, indices)
        return Work(samples, lambda outputs, _: self._losses(outputs, tokens))

    def evaluation(self, examples: Examples) -> EvaluationWork:
        samples, tokens = self._samples(examples, range(len(examples)))

        def score(outputs: Tensor) -> dict[str, Tensor]:
            gaps, sizes = outputs[:, 0] - outputs[:, 1], outputs[:, :2].abs().sum(1)
            figures = ranking.of_pairs(self.options.beta * gaps, self.options.beta * sizes)
            return {"loss": self._losses(outputs, tokens), **figures}

        return EvaluationWork(samples, score, [1] * len(examples))

    def _samples(self, examples: Examples, indices: Sequence[int]) -> tuple[Samples, float]:
        """Each gives its answers' mean log-probabilities, and the chosen text's summed loss.

        Also how many tokens that is summed over, on average.
        """
        pairs = [examples.parts(index) for index in indices]
        is_orpo = self.options.loss == "orpo"
        scored = [[_with_prompt(one) if is_orpo else one, other] for one, other in pairs]

        def run(forward: Forward, micro_step: MicroStep, rank: int) -> Tensor:
            batch = self.language.batch_of(scored, micro_step, rank)
            losses = forward(batch, summed=False)
            if not micro_step[rank]:
                return losses.sum().expand(1, 3)
            each, rows = iter(losses.split(batch.label_counts)), []
            for number in micro_step[rank]:
                text, rejected = next(each), next(each)
                answer = np.flatnonzero(pairs[number][0].mask[scored[number][0].mask])
                chosen = text[on_device(answer, text.device)]
                rows.append(torch.stack([-chosen.mean(), -rejected.mean(), text.sum()]))
            return torch.stack(rows)

        tokens = sum(int(chosen.mask.sum()) for chosen, _ in scored) / len(scored)
        return self.language.samples_with(scored, run), tokens

    def _losses(self, outputs: Tensor, tokens: float) -> Tensor:
        means, beta = outputs[:, :2], self.options.beta
        if self.options.loss == "simpo":
            return -functional.logsigmoid(beta * (means[:, 0] - means[:, 1]) - self.options.gamma)
        # An answer of probability 1 would have infinite odds.
        odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-7)))
        return outputs[:, 2] / tokens - beta * functional.logsigmoid(odds[:, 0] - odds[:, 1])


def _with_prompt(part: Part) -> Part:
    places = np.arange(len(part.ids))
    return part._replace(mask=(places > 0) & (places <= np.flatnonzero(part.mask)[-1]))
