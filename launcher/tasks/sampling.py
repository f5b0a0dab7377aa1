"""Generating answers from a model that is being trained, on all ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.artifacts.settings import token_ids
from launcher.models import towers
from launcher.models.generation import Prompt, Sampled, Sampling, TextGenerator
from launcher.tasks.causal import CausalLoss
from launcher.tasks.task import Runner, Stopped

_CACHE_ON_A_CPU = 2**29


class Policy(CausalLoss):
    """Given a function, it calls that. An engine lends its weights only within `forward`."""

    def forward(self, batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not callable(batch):
            return super().forward(batch, *args, **kwargs)
        try:
            batch()
        finally:
            self.batcher.use(self.batcher.mode, self.batcher.masked)
        return torch.zeros(1)


class Sampler:
    def __init__(self, policy: Policy, stops: Sequence[int], device: torch.device) -> None:
        model = policy.model.get_base_model()
        own = towers.text_generator(model).generation_config.eos_token_id
        self.generator = TextGenerator(model, token_ids(stops, own))
        # The weights may lie elsewhere, or be float32, until the engine lends them.
        self.generator.device, self.generator.dtype = device, policy.dtype
        self._policy, config = policy, model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        width *= getattr(config, "num_key_value_heads", None) or heads
        self._bytes_a_token = 2 * config.num_hidden_layers * width * policy.dtype.itemsize

    def answers(self, runner: Runner, prompts: Sequence[Prompt], how: Sampling) -> list[Sampled]:
        """To all prompts, on every rank. Neighbours stay together, as they may be equal."""
        world, own = runner.world, list[Sampled]()
        start, end = (len(prompts) * (world.rank + n) // world.size for n in (0, 1))
        self.generator.sampling = how
        self._policy.eval()

        def generate() -> None:
            # All ranks take the same trial, which may well end in the middle of a pass.
            self.generator.try_out()
            with self._in_step(runner), suppress(Stopped):
                own.extend(self._generated(runner, prompts[start:end]))

        with torch.no_grad():
            runner.forward(generate)
        answers = [one for part in world.all_gather(own) for one in part]
        if len(answers) < len(prompts):
            raise Stopped
        return answers

    def _generated(self, runner: Runner, prompts: Sequence[Prompt]) -> list[Sampled]:
        def on_token(_: int) -> None:
            runner.control.heartbeat()
            if runner.control.stop_signal:
                raise Stopped

        found: dict[int, Sampled] = {}
        for batch in self.generator.batches(prompts, self._room(runner)):
            sampled = self.generator.sample([prompts[number] for number in batch], on_token)
            found |= zip(batch, sampled, strict=True)
        return [found[number] for number in range(len(prompts))]

    def _room(self, runner: Runner) -> int:
        """How many tokens a batch's cache may have. It is copied as it grows or loses rows."""
        free = _CACHE_ON_A_CPU
        if (device := runner.world.device).type == "cuda":
            unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = (torch.cuda.mem_get_info(device)[0] + unused) // 3
        # It has the room of the activations. After running out of memory, the budget is lower.
        return int(min(free // self._bytes_a_token, 16 * runner.token_budget))

    @contextmanager
    def _in_step(self, runner: Runner) -> Iterator[None]:
        """A sharded model needs all ranks for each pass, so those that are done take idle ones."""
        if not runner.in_step or runner.world.size == 1:
            yield
            return

        def anyone_goes_on(does: bool) -> bool:
            votes = torch.tensor([int(does)], device=runner.world.device)
            runner.world.all_reduce(votes, dist.ReduceOp.MAX)
            return bool(votes)

        def announce(*_: object) -> None:
            anyone_goes_on(True)

        with self.generator.model.register_forward_pre_hook(announce):
            yield
        while anyone_goes_on(False):
            self.generator.generate([Prompt([0], 1)])
            runner.control.heartbeat()
