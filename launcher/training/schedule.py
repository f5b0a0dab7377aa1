"""The learning rate, as a function of the step alone."""

import math

from launcher.config.schema import TrainConfig


def learning_rate(train: TrainConfig, step: int, steps: int) -> float:
    """The rate of a step, counted from 1, as transformers' schedules with warm-up give it."""
    done = step - 1
    if done < train.warmup_steps:
        return train.learning_rate * done / train.warmup_steps
    progress = (done - train.warmup_steps) / (steps - train.warmup_steps)
    shares = {
        "constant": 1,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return train.learning_rate * shares[train.schedule]
