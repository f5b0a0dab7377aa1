"""`task.loss`: the user's function from trained tokens to a loss for each."""

import copy
import sys
from contextlib import redirect_stdout

import torch
from torch import Tensor

from launcher.config.schema import Config
from launcher.errors import InputError, RunError
from launcher.extend import LabelTokens
from launcher.plugins import Plugin

KEY = "task.loss"
_TRIED_COUNTS = [5, 1, 6]
"""The trained tokens of the made-up examples that a function is tried on."""


def token_facts(labels: Tensor, label_counts: list[int]) -> Tensor:
    """A row for each token: its label, its position and its example's count."""
    positions = torch.cat([torch.arange(count) for count in label_counts])
    counts = torch.tensor(label_counts).repeat_interleave(torch.tensor(label_counts))
    return torch.cat([labels[:, None], torch.stack([positions, counts], 1).to(labels.device)], 1)


class TokenLoss:
    def __init__(self, plugin: Plugin, vocabulary: int) -> None:
        """Tries the function, which also shows whether it needs the logits."""
        self._plugin, self._function = plugin, plugin.function(KEY, "tokens")
        self._error: type[Exception] = InputError
        self.reads_logits = False
        with redirect_stdout(sys.stderr), torch.enable_grad():
            self._try(vocabulary)
        self._error = RunError

    @classmethod
    def of(cls, config: Config, vocabulary: int) -> "TokenLoss | None":
        plugin = config.plugins.get(KEY)
        return cls(plugin, vocabulary) if plugin else None

    def idle(self) -> "TokenLoss":
        """For a rank without examples: it takes the same path, but the user sees no filler."""
        plain = copy.copy(self)
        plain._function = lambda tokens: -tokens.log_probs
        return plain

    def __call__(self, log_probs: Tensor, facts: Tensor, logits: Tensor | None = None) -> Tensor:
        def read_logits() -> Tensor:
            if logits is None:
                raise RuntimeError("read tokens.logits in every call of the loss, or in none.")
            self.reads_logits = True
            return logits

        if not len(log_probs):
            return log_probs
        labels, positions, counts = facts.unbind(1)
        tokens = LabelTokens(log_probs, labels, positions, counts, read_logits)
        with (
            torch.autocast(log_probs.device.type, enabled=False),
            self._plugin.running(KEY, self._error),
        ):
            losses = self._function(tokens)
        if not (isinstance(losses, Tensor) and losses.shape == log_probs.shape):
            found = type(losses).__name__
            found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else found
            raise self._refusal(
                f"must return a tensor with one loss for each token, of shape ({len(labels)},), "
                f"but returned {found}. Do not sum or average: the launcher does that."
            )
        self._is_differentiable = losses.requires_grad
        # Every rank must take the backward pass, though its own losses may be constants.
        return losses.float() if losses.requires_grad else losses.float() + 0 * log_probs

    def _try(self, vocabulary: int) -> None:
        draw, count = torch.Generator().manual_seed(0), sum(_TRIED_COUNTS)
        logits = torch.randn(count, vocabulary, generator=draw)
        labels = torch.randint(vocabulary, (count,), generator=draw)
        # From unlikely to nearly certain.
        logits[range(count), labels] = logits.logsumexp(1) + torch.linspace(-8, 4, count)
        facts = token_facts(labels, _TRIED_COUNTS)

        def losses(some: slice) -> Tensor:
            own = logits[some]
            return self(own.log_softmax(1).gather(1, labels[some, None])[:, 0], facts[some], own)

        logits.requires_grad_()
        whole = losses(slice(None))
        if not whole.isfinite().all():
            raise self._refusal("gave a loss that is not finite, on made-up tokens.")
        # A loss may well leave out all of these tokens, by their labels or positions.
        if problem := gradient_problem(whole.sum(), [logits], self._is_differentiable):
            raise self._refusal(problem)
        apart = torch.cat([losses(slice(3)), losses(slice(3, 4)), losses(slice(4, None))])
        if not torch.allclose(apart, whole, rtol=1e-4, atol=1e-6):
            raise self._refusal(
                "gave other losses when the same tokens came in smaller groups, so the result "
                "would depend on the micro-batches. Compute each token's loss from that token "
                "alone, without a mean or sum over tokens, random numbers or state."
            )

    def _refusal(self, problem: str) -> Exception:
        return self._error(self._plugin.says(KEY, problem))


def gradient_problem(loss: Tensor, inputs: list[Tensor], may_be_zero: bool = False) -> str | None:
    """What is wrong with a user's function, if the model could not learn from its result."""
    try:
        grads = torch.autograd.grad(loss, inputs, materialize_grads=True)
    except RuntimeError as error:
        return f"fails in the backward pass: {error}"
    if not all(grad.isfinite().all() for grad in grads):
        return "has a gradient that is not finite, on made-up log-probabilities."
    if not (may_be_zero or any(grad.any() for grad in grads)):
        return (
            "has no gradient, so nothing would be learnt. Compute it from log_probs with torch's "
            "operations, and do not detach the result."
        )
    return None
