"""From the rewards of groups of answers to their advantages and figures."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from launcher.tasks.grpo_spec import REWARD, GrpoSpec
from launcher.tasks.rewards import Scored

Array = NDArray[np.float64]
_EPSILON = 1e-4


class GroupRewards:
    """NaN stands where a reward does not apply."""

    def __init__(self, scored: Sequence[Scored], options: GrpoSpec) -> None:
        self._scored, self._scale = scored, options.scale_rewards
        each = np.array([one.by_reward for one in scored], np.float64).swapaxes(0, 1)
        weights = np.array(options.reward_weights or [1.0] * len(each))[:, None, None]
        self.total: Array = np.where(np.isnan(each).all(0), np.nan, np.nansum(each * weights, 0))
        """By group and answer."""
        self.by_name = {REWARD: self.total, **dict(zip(options.reward_names, each, strict=True))}

    @cached_property
    def advantages(self) -> Array:
        """They are exactly 0 in a group of equal rewards."""
        found, of_batch = np.zeros_like(self.total), _spread(self.total)
        for own, rewards in zip(found, self.total, strict=True):
            if len(np.unique(rewards[known := ~np.isnan(rewards)])) > 1:
                spread = _spread(rewards) if self._scale == "group" else of_batch
                own[known] = rewards[known] - rewards[known].mean()
                own /= 1 if self._scale == "none" else spread + _EPSILON
        return found

    @property
    def figures(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for name, rewards in self.by_name.items():
            if not np.isnan(rewards).all():
                found |= {name: float(np.nanmean(rewards)), f"{name}_std": _spread(rewards)}
        logged = defaultdict[str, list[float]](list)
        for name, value in (pair for one in self._scored for pair in one.logged):
            logged[f"logged_{name}"] += [value] * math.isfinite(value)
        found["flat_groups"] = float((~self.advantages.any(1)).mean())
        return found | {name: fmean(values) for name, values in logged.items() if values}

    @property
    def parts(self) -> dict[str, Array]:
        """Each group's. Their mean is that of the answers to which the reward applies."""
        return {
            name: np.nansum(rewards, 1) * len(rewards) / max((~np.isnan(rewards)).sum(), 1)
            for name, rewards in self.by_name.items()
        }


def _spread(rewards: Array) -> float:
    known = rewards[~np.isnan(rewards)]
    return float(known.std(ddof=1)) if len(known) > 1 else 0.0
