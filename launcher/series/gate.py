"""Whether a candidate is good enough."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from launcher.config.series import HIGHER_IS_BETTER, GateConfig
from launcher.errors import InputError, did_you_mean
from launcher.evaluation.paired import Difference
from launcher.evaluation.results import Comparison, Evaluation, Role
from launcher.series.history import Check, Verdict

_SAME_LOSS = 1e-6
"""Two runs of one config differ by about a tenth of this, relatively, on other ranks."""
_ACCEPT = "If those rows are out of date, `retrain --accept` promotes it all the same"


@dataclass(frozen=True)
class _Contest:
    """The candidate and its rival in one metric, on one set of rows."""

    name: str
    new: float
    old: float
    higher_is_better: bool
    difference: Difference | None
    rival: Role

    @classmethod
    def of(cls, name: str, gate: GateConfig, scores: Comparison) -> "_Contest":
        rival: Role = "current" if "current" in scores.metrics else "base"
        new, old = (_figure(scores, role, name) for role in ("candidate", rival))
        known = HIGHER_IS_BETTER | scores.higher_is_better
        higher = gate.direction(known) if name == gate.metric else known[name]
        if higher is None:
            raise InputError(f"retrain.gate.higher_is_better: is needed for {name}.")
        return cls(name, new, old, higher, scores.differences.get(name), rival)

    @property
    def gain(self) -> float:
        if self.name == "loss" and math.isclose(self.new, self.old, rel_tol=_SAME_LOSS):
            return 0
        # Rounded, or 0.57 would be worse than 0.58 by more than 0.01.
        return round(self.new - self.old if self.higher_is_better else self.old - self.new, 12)

    @property
    def gains(self) -> tuple[float, float]:
        """The least and the most that the interval allows."""
        if not (known := self.difference):
            return self.gain, self.gain
        return (known.low, known.high) if self.higher_is_better else (-known.high, -known.low)

    @property
    def interval(self) -> str:
        known = self.difference
        assert known
        return f"{known.mean:+.3g}, 95% interval {known.low:+.3g} to {known.high:+.3g}"

    def __str__(self) -> str:
        text = f"{self.name} is {self.new:.5g} against {self.old:.5g} of the {self.rival} model"
        return text + (f" ({self.interval})" if self.difference else "")


def judge(gate: GateConfig, evaluation: Evaluation, excused: bool = False) -> Verdict:
    """An `excused` candidate may do worse on the current model's own rows."""
    main = _Contest.of(gate.metric, gate, evaluation)
    known = HIGHER_IS_BETTER | evaluation.higher_is_better
    measured = (name for name in evaluation.metrics[main.rival] if name in known)
    others = {
        name: _Contest.of(name, gate, evaluation)
        for name in measured
        if name != gate.metric and name in evaluation.metrics["candidate"]
    }
    rows = evaluation.answered if gate.metric == "exact_match" else 0
    rows, loss = rows or evaluation.rows, others.get("loss")
    paired = loss if loss and loss.difference and not main.difference else main
    text = f"{main}, on {rows:,} rows" if rows else f"{main}, on evaluate.command's own rows"
    text += f" (loss: {paired.interval})" if paired is not main else ""
    text += f", with a margin of {gate.margin:g}" if gate.margin else ""
    checks = [Check(passed=main.gain >= -gate.margin, text=text)]
    if main.gain == 0:
        checks.append(_tie(gate, loss))
    elif main.gain > 0 >= main.gains[0] and gate.margin <= 0:
        # A gain that may be chance does not pay for a loss that is not. DPO's margin is no score.
        checks += [
            Check(passed=False, text=f"the gain may be chance, and {other}")
            for other in others.values()
            if other.difference and other.gains[1] < 0 and other.name != "margin"
        ]
    if evaluation.seen_by_current and not all(check.passed for check in checks):
        checks = _uneven(checks, main, evaluation, excused)
    if 0 < min(rows, evaluation.prompts or rows) < gate.min_rows:
        checks.append(Check(passed=False, text=f"retrain.gate.min_rows is {gate.min_rows}"))
    checks += _thresholds(gate, evaluation)
    checks += [] if excused else _on_earlier_rows(gate, evaluation, main)
    return Verdict(
        metric=gate.metric,
        candidate=main.new,
        incumbent=main.old,
        rows=rows,
        interval=paired.difference,
        interval_of=paired.name if paired.difference else None,
        checks=checks,
    )


def _uneven(
    checks: list[Check], main: _Contest, evaluation: Evaluation, excused: bool
) -> list[Check]:
    """For a candidate that lost on rows which its rival knows by heart."""
    base = replace(main, old=_figure(evaluation, "base", main.name), difference=None, rival="base")
    seen = f"the current model was trained on {evaluation.seen_by_current:,} of these rows"
    if excused:
        return [Check(passed=base.gain > 0, text=f"{checks[0].text}, but {seen}, and {base}")]
    advice = Check(passed=False, text=f"{seen}. With `retrain --accept`, beating the base will do")
    return [one.model_copy(update={"on_earlier_rows": True}) for one in [*checks, advice]]


def _tie(gate: GateConfig, loss: _Contest | None) -> Check:
    if loss and loss.gain != 0:
        return Check(passed=loss.gain > 0, text=f"a tie goes to the held-out loss: {loss}")
    if gate.margin > 0:
        return Check(passed=True, text="the margin allows a tie")
    return Check(passed=False, text="a tie keeps the current model")


def _thresholds(gate: GateConfig, evaluation: Evaluation) -> Iterator[Check]:
    for words, thresholds, sign in (("at least", gate.at_least, 1), ("at most", gate.at_most, -1)):
        for name, bound in thresholds.items():
            value = _figure(evaluation, "candidate", name)
            text = f"{name} is {value:.5g}, and must be {words} {bound:g}"
            yield Check(passed=sign * value >= sign * bound, text=text)


def _on_earlier_rows(gate: GateConfig, evaluation: Evaluation, today: _Contest) -> Iterator[Check]:
    """The current model was chosen for doing well on these, so it need not be matched exactly."""
    which = "rows that the current model was promoted on"
    if problem := evaluation.earlier_problem:
        text = f"the {which} cannot be scored: {problem.removesuffix('.')}. {_ACCEPT}"
        yield Check(passed=False, text=text, on_earlier_rows=True)
    elif earlier := evaluation.earlier:
        is_measured = gate.metric in earlier.metrics["candidate"]
        then = _Contest.of(gate.metric if is_measured else "loss", gate, earlier)
        if is_measured and (then.gain != 0 or gate.metric == "loss"):
            allowed = max(gate.margin, 0)
            clearly = then.gains[1] < -allowed
            outweighs = then.gain + max(today.gain, 0) < -allowed
            if evaluation.earlier_still_held_out:  # Today's figure has them in it.
                passed = not (clearly and outweighs)
            else:
                passed = not (clearly or (outweighs and earlier.rows >= gate.min_rows))
        elif not evaluation.earlier_still_held_out and (is_measured or today.gain == 0):
            then = _Contest.of("loss", gate, earlier)  # A tie goes to the loss here too.
            passed = then.gains[1] >= 0
        else:
            return
        text = f"on the {earlier.rows:,} {which}, {then}" + ("" if passed else f". {_ACCEPT}")
        yield Check(passed=passed, text=text, on_earlier_rows=True)


def _figure(scores: Comparison, role: Role, name: str) -> float:
    measured = scores.metrics[role]
    if name not in measured:
        raise InputError(
            f'retrain.gate: "{name}" was not measured on the {role} model, only '
            f"{', '.join(measured)}.{did_you_mean(name, measured)}"
        )
    return measured[name]
