"""Whether a candidate is good enough."""

import re

from launcher.config.series import Gate
from launcher.errors import InputError, did_you_mean
from launcher.evaluation.results import Evaluation, Role
from launcher.series.folder import Check, Verdict


def judge(gate: Gate, evaluation: Evaluation) -> Verdict:
    rival: Role = "current" if "current" in evaluation.metrics else "base"
    new = _figure(evaluation, "candidate", gate.metric)
    old = _figure(evaluation, rival, gate.metric)
    higher = gate.higher_is_better
    if higher is None:
        higher = not re.search("loss|perplexity|error", gate.metric, re.IGNORECASE)
    # Rounded, or 0.57 would be worse than 0.58 by more than 0.01.
    passed = round(old - new if higher else new - old, 12) <= gate.margin
    margin = f", with a margin of {gate.margin:g}" if gate.margin else ""
    text = f"{gate.metric} is {new:.5g} against {old:.5g} of the {rival} model{margin}"
    checks = [Check(passed=passed, text=text)]
    for words, thresholds, sign in (("at least", gate.at_least, 1), ("at most", gate.at_most, -1)):
        for name, bound in thresholds.items():
            value = _figure(evaluation, "candidate", name)
            text = f"{name} is {value:.5g}, and must be {words} {bound:g}"
            checks.append(Check(passed=sign * value >= sign * bound, text=text))
    return Verdict(metric=gate.metric, candidate=new, incumbent=old, checks=checks)


def _figure(evaluation: Evaluation, role: Role, name: str) -> float:
    measured = evaluation.metrics[role]
    if name not in measured:
        raise InputError(
            f'retrain.gate: "{name}" was not measured on the {role} model, only '
            f"{', '.join(measured)}.{did_you_mean(name, measured)}"
        )
    return measured[name]
