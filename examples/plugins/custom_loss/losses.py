"""Losses for supervised fine-tuning. Each gets some trained tokens, and gives a loss for each.

The launcher averages them over all trained tokens of the step. Choose one with
`task.loss: losses.py:NAME`.
"""

import torch

from launcher.extend import LabelTokens


def focal(tokens: LabelTokens) -> torch.Tensor:
    """Tokens that the model already predicts well count for less."""
    return -((1 - tokens.log_probs.exp()) ** 2) * tokens.log_probs


def dft(tokens: LabelTokens) -> torch.Tensor:
    """Dynamic fine-tuning: each token is weighted by its own probability."""
    return -tokens.log_probs.exp().detach() * tokens.log_probs


def ends_count_double(tokens: LabelTokens) -> torch.Tensor:
    """Weights the first trained token of an example, and the last, which ends the answer."""
    at_an_end = (tokens.positions == 0) | (tokens.positions == tokens.counts - 1)
    return -tokens.log_probs * (1 + at_an_end)


def smoothed(tokens: LabelTokens) -> torch.Tensor:
    """Label smoothing with a z-loss. Both need the logits of the whole vocabulary."""
    log_z = tokens.logits.logsumexp(1)
    uniform = log_z - tokens.logits.mean(1)
    return -0.9 * tokens.log_probs + 0.1 * uniform + 1e-4 * log_z**2
