"""The learning rate, as a function of the step alone."""

import math

from launcher.config.schema import TrainConfig
from launcher.data.batches import warmup_steps


def learning_rate(train: TrainConfig, step: int, steps: int) -> float:
    """The rate of a step, counted from 1, as transformers' schedules with warm-up give it."""
    done, warmup = step - 1, warmup_steps(train, steps)
    if done < warmup:
        return train.learning_rate * done / warmup
    progress = (done - warmup) / (steps - warmup)
    shares = {
        "constant": 1,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    floor = train.min_learning_rate
    return floor + (train.learning_rate - floor) * shares[train.schedule]
