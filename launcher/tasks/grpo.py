"""Group relative policy optimization: sample answers, score them, and step towards the better ones.

Each batch of answers gives one update, so the ratio to the sampling model is 1, and needs no clip.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn import functional
from transformers import AutoTokenizer

from launcher.data.batches import total_steps
from launcher.data.cache import Examples, Part
from launcher.distributed.main_rank import warn
from launcher.errors import InputError, RunError
from launcher.models.generation import GREEDY, Prompt, Sampled, Sampling
from launcher.runs.exhibits import Exhibit, ScoredAnswer
from launcher.tasks.advantages import GroupRewards
from launcher.tasks.grpo_spec import MODEL_KEY, REWARD, GrpoSpec
from launcher.tasks.reward_model import RewardModel
from launcher.tasks.rewards import AnswerGroup, Scored, Scorer
from launcher.tasks.sampling import Policy, Sampler
from launcher.tasks.sft import LanguageTask, Sft
from launcher.tasks.task import (
    BetweenSteps,
    EvaluationWork,
    Forward,
    MicroStep,
    Needed,
    Runner,
    Samples,
    Task,
    TaskInputs,
    Work,
)

_SHOWN, _SHOWN_CHARACTERS = 3, 1500
_FLAT_FOR_TOO_LONG = 10


def build(given: TaskInputs) -> Task:
    return Grpo(given)


@dataclass(frozen=True)
class _Rollout:
    """The answers to some prompts, group after group."""

    prompts: list[Prompt]
    answers: list[Sampled]
    groups: list[AnswerGroup]
    rewards: GroupRewards

    def part(self, number: int) -> Part:
        asked, ids = self.prompts[number].ids, self.answers[number].ids
        return Part(np.array([*asked, *ids]), np.arange(len(asked) + len(ids)) >= len(asked))

    @property
    def exhibit(self) -> Exhibit:
        shown = [
            ScoredAnswer(
                prompt=group.row["messages"][-1]["content"][-_SHOWN_CHARACTERS:],
                answer=group.texts[0][:_SHOWN_CHARACTERS],
                reward=None if math.isnan(total[0]) else total[0],
            )
            for group, total in zip(self.groups[:_SHOWN], self.rewards.total, strict=False)
        ]
        return Exhibit(answers=shown)


class Grpo(LanguageTask):
    def __init__(self, given: TaskInputs) -> None:
        config, device = given.config, given.world.device
        assert isinstance(config.task, GrpoSpec)
        self.config, self.options = config, config.task
        self.flat_steps = 0
        self.steps = total_steps(config.train, len(given.data.train))
        policy = Policy(given.model, given.dtype)
        super().__init__(Sft(given.model, given.dtype, device, loss=policy))
        self.sampler = Sampler(policy, given.data.stop_token_ids, device)
        trusted = config.model.trust_remote_code
        self.tokenizer: Any = AutoTokenizer.from_pretrained(
            given.data.tokenizer_folder, local_files_only=True, trust_remote_code=trusted
        )
        model = given.other_models.get(MODEL_KEY)
        by_model = RewardModel(model, given.dtype, device, trusted) if model else None
        self.scorer = Scorer(config, by_model, lambda: self.runner.control.heartbeat())

    def trial(self, examples: Examples, index: int) -> Samples:
        ids = np.append(examples[index][0], 0)
        return self.language.samples_of([[Part(ids, np.arange(len(ids)) > 0)]])

    def start(self, runner: Runner, needed: Needed, file: Path) -> None:
        self.runner: Runner = runner
        self.reference = runner.weights() if self.options.beta else None

    def work(self, examples: Examples, indices: Sequence[int], step: int) -> Work:
        options = self.options
        how = Sampling(options.temperature, options.top_p)
        rollout = self._rollout(examples, indices, how, options.samples, step)
        self.flat_steps = 0 if rollout.rewards.advantages.any() else self.flat_steps + 1
        if self.flat_steps == _FLAT_FOR_TOO_LONG:
            warn(
                self.runner.world,
                f"in {self.flat_steps} steps up to step {step}, all answers to a prompt got the "
                "same reward, which teaches nothing. Look at the answers in the report.",
            )
        return self._learning_from(rollout)

    def _learning_from(self, rollout: _Rollout) -> Work:
        options, device = self.options, self.runner.world.device
        advantages = rollout.rewards.advantages.flatten()
        lengths = [len(answer.ids) for answer in rollout.answers]
        # Without an advantage or a KL term, an answer has no gradient.
        taught = [n for n, advantage in enumerate(advantages) if advantage or options.beta]
        parts = {number: rollout.part(number) for number in taught}
        chunks = self._chunks(parts)
        samples = [[parts[number] for number in chunk] for chunk in chunks]
        reference = dict(zip(taught, self._of_reference([*parts.values()]), strict=False))
        divergences = torch.zeros(len(lengths), device=device)

        def loss_of(number: int, log_probs: Tensor) -> Tensor:
            ratios = (log_probs - log_probs.detach()).exp()
            losses = -ratios * float(advantages[number])
            if options.beta:
                gaps = reference[number][: len(log_probs)] - log_probs
                divergence = (gaps.expm1() - gaps) * ratios
                divergences[number] = divergence.detach().sum()
                losses = losses + options.beta * divergence
            return losses.mean() if options.loss == "grpo" else losses.sum()

        def run(forward: Forward, micro_step: MicroStep, rank: int) -> Tensor:
            each = self._log_probs(forward, samples, micro_step, rank)
            if not micro_step[rank]:
                return each[0]
            rest = iter(each)
            own = ([loss_of(n, next(rest)) for n in chunks[place]] for place in micro_step[rank])
            return torch.stack([torch.stack(losses).sum() for losses in own])

        def figures() -> dict[str, float]:
            found = rollout.rewards.figures | {
                "answer_length": fmean(lengths),
                "cut_off": fmean(not answer.has_ended for answer in rollout.answers),
                "entropy": math.fsum(answer.entropy for answer in rollout.answers) / sum(lengths),
            }
            if options.beta:
                self.runner.world.all_reduce(divergences)
                found["kl"] = math.fsum(divergences.tolist()) / sum(lengths)
            return found

        counts = {"dapo": sum(lengths), "dr_grpo": len(lengths) * options.max_new_tokens}
        return Work(
            self.language.samples_with(samples, run),
            lambda losses, _: losses,
            owners=[chunk[0] // options.samples for chunk in chunks],
            count=counts.get(options.loss, len(lengths)),
            tokens=sum(lengths) + sum(len(one.ids) for one in rollout.prompts),
            figures=figures,
            exhibit=rollout.exhibit,
        )

    def evaluation(self, examples: Examples) -> EvaluationWork:
        """Of each row's greedy answer. Its loss is the negative reward, so that lower is better."""
        rollout = self._rollout(examples, range(len(examples)), GREEDY, 1, self.steps + 1)
        rewards = rollout.rewards.parts
        parts = {
            "loss": 0 - rewards[REWARD],
            **rewards,
            "answer_length": [len(answer.ids) for answer in rollout.answers],
            "cut_off": [not answer.has_ended for answer in rollout.answers],
        }
        figures = {name: torch.tensor(own, dtype=torch.float64) for name, own in parts.items()}
        return EvaluationWork(None, lambda _: figures, [1] * len(examples), exhibit=rollout.exhibit)

    def _rollout(
        self, examples: Examples, indices: Sequence[int], how: Sampling, size: int, step: int
    ) -> _Rollout:
        prompts = []
        for index in indices:
            ids = examples[index][0].tolist()
            room = (self.config.data.max_length or 2**31) - len(ids)
            asked = Prompt(ids, min(self.options.max_new_tokens, room))
            for sample in range(size):
                key = f"{self.config.train.seed} {step} {index} {sample}"
                prompts.append(replace(asked, seed=xxhash.xxh3_64_intdigest(key.encode())))
        answers = self.sampler.answers(self.runner, prompts, how)
        # Its answers would all be alike, and so take no pass that shows it.
        if not all(math.isfinite(answer.entropy) for answer in answers):
            raise RunError(
                f"The logits of step {step} are not finite. Lower train.learning_rate, or in "
                "float16 set model.dtype to bfloat16. Then submit with --restart."
            )
        groups = []
        for place, index in enumerate(indices):
            ids = [answer.ids for answer in answers[place * size : (place + 1) * size]]
            unended = [[*self.sampler.generator.without_stop(one)] for one in ids]
            texts = [self.tokenizer.decode(one, skip_special_tokens=True) for one in unended]
            groups.append(AnswerGroup(examples.origin(index), examples.cells(index), texts, ids))
        rewards = GroupRewards(self._scored(groups, step - 1), self.options)
        return _Rollout(prompts, answers, groups, rewards)

    def _scored(self, groups: list[AnswerGroup], step: int) -> list[Scored]:
        """Each rank scores some groups. All raise the error of any."""
        world = self.runner.world
        own: list[Scored] | InputError
        try:
            own = self.scorer.score(groups[world.rank :: world.size], step, self.steps)
        except InputError as error:
            own = error
        found = [Scored()] * len(groups)
        for rank, theirs in enumerate(world.all_gather(own)):
            if isinstance(theirs, InputError):
                raise BetweenSteps(*theirs.problems)
            found[rank :: world.size] = theirs
        return found

    def _chunks(self, parts: dict[int, Part]) -> list[list[int]]:
        """A group's answers go into one micro-batch, as far as they fit, to share their prompt."""
        if not self.language.shares:
            return [[number] for number in parts]
        total = sum(len(part.ids) for part in parts.values())
        most = min(self.runner.token_budget, total / self.runner.world.size)
        chunks, size, tokens = list[list[int]](), self.options.samples, 0
        for number, part in parts.items():
            tokens += len(part.ids)
            if not chunks or chunks[-1][0] // size != number // size or tokens > most:
                chunks.append([])
                tokens = len(part.ids)
            chunks[-1].append(number)
        return chunks

    def _log_probs(
        self, forward: Forward, samples: Sequence[Sequence[Part]], micro_step: MicroStep, rank: int
    ) -> Sequence[Tensor]:
        """Of each answer's tokens, at the temperature that they were sampled at."""
        batch = self.language.batch_of(samples, micro_step, rank)
        losses = forward(batch, summed=False, temperature=self.options.temperature)
        each: Sequence[Tensor] = (-losses).split(batch.label_counts)
        return each

    def _of_reference(self, parts: list[Part]) -> Sequence[Tensor]:
        """Their log-probabilities under the weights that the run started with, padded."""
        if self.reference is None:
            return []
        samples, width = [[part] for part in parts], max(int(part.mask.sum()) for part in parts)

        def run(forward: Forward, micro_step: MicroStep, rank: int) -> Tensor:
            each = self._log_probs(forward, samples, micro_step, rank)
            return torch.stack([functional.pad(one, (0, width - len(one))) for one in each])

        with self.runner.using(self.reference):
            return self.runner.outputs(self.language.samples_with(samples, run)).unbind()
