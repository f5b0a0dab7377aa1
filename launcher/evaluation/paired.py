"""How much two models differ on the same rows, and how sure that is."""

import math
from collections.abc import Iterable
from statistics import NormalDist

from pydantic import BaseModel

ByPrompt = dict[int, tuple[float, float]]
"""For each prompt, its part of a metric's sum and of what that is divided by."""

_Z = NormalDist().inv_cdf(0.975)
_STUDENT = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764}


class Difference(BaseModel):
    """The candidate's figure less its rival's, with a 95% interval."""

    mean: float
    low: float
    high: float


def by_prompt(prompts: Iterable[int], parts: Iterable[float], weights: Iterable[float]) -> ByPrompt:
    """Rows with one prompt are no independent evidence, so they count as one observation."""
    sums: ByPrompt = {}
    for prompt, part, weight in zip(prompts, parts, weights, strict=True):
        total, count = sums.get(prompt, (0.0, 0.0))
        sums[prompt] = total + part, count + weight
    return sums


def difference(candidate: ByPrompt, rival: ByPrompt) -> Difference | None:
    """Student's interval for a ratio of sums, whose error is taken by linearization."""
    pairs = [(own - rival[key][0], n) for key, (own, n) in candidate.items() if key in rival and n]
    if (count := len(pairs)) < 2:
        return None
    total = math.fsum(weight for _, weight in pairs)
    mean = math.fsum(gap for gap, _ in pairs) / total
    squares = math.fsum((gap - mean * weight) ** 2 for gap, weight in pairs)
    reach = _quantile(count - 1) * math.sqrt(squares * count / (count - 1)) / total
    return Difference(mean=mean, low=mean - reach, high=mean + reach)


def _quantile(freedom: int) -> float:
    """Beyond the table, the Cornish-Fisher series is right to 0.1%."""
    z = _Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return _STUDENT.get(freedom) or sum(term / freedom**n for n, term in enumerate(terms))
