import math

import numpy as np
import pytest

from launcher.config.loading import load
from launcher.config.series import GateConfig
from launcher.errors import InputError
from launcher.evaluation.paired import Difference, by_prompt, difference
from launcher.evaluation.results import Comparison, Evaluation
from launcher.series.gate import judge
from launcher.series.settings import for_series
from tests.series.team import Team

SCORE = {"metric": "score", "higher_is_better": True}


def scored(rows=20, differences=None, earlier=None, **metrics):
    return Evaluation(
        models={},
        metrics=metrics,
        rows=rows,
        differences=differences or {},
        earlier=earlier,
        answered=0,
        samples=[],
        gpu_seconds=0,
    )


def around(mean, reach):
    return Difference(mean=mean, low=mean - reach, high=mean + reach)


@pytest.mark.parametrize(
    ("gate", "loss", "score", "passed"),
    [
        ({}, 0.9999, 0.0, True),
        ({}, 1.0, 1.0, False),
        ({}, 0.9999999, 1.0, False),
        ({"margin": 0.1}, 1.0, 0.0, True),
        ({}, 1.0001, 1.0, False),
        ({"margin": 0.1}, 1.1, 0.0, True),
        ({"margin": 0.1}, 1.11, 0.0, False),
        ({"margin": -0.1}, 0.95, 1.0, False),
        (SCORE, 9.0, 0.59, True),
        (SCORE, 0.1, 0.57, False),
        (SCORE, 0.9, 0.58, True),
        (SCORE, 1.0, 0.58, False),
        (SCORE, 1.2, 0.58, False),
        (SCORE | {"margin": 0.01}, 1.2, 0.58, False),
        (SCORE | {"margin": 0.01}, 9.0, 0.57, True),
        (SCORE | {"higher_is_better": False}, 9.0, 0.57, True),
        ({"at_least": {"score": 0.6}}, 0.5, 0.6, True),
        ({"at_least": {"score": 0.6}}, 0.5, 0.59, False),
        ({"at_most": {"loss": 0.4}}, 0.5, 1.0, False),
        ({}, float("nan"), 1.0, False),
    ],
)
def test_candidate_must_match_the_current_model_and_the_thresholds(gate, loss, score, passed):
    rival, candidate = {"loss": 1.0, "score": 0.58}, {"loss": loss, "score": score}
    later = scored(base={"loss": 99.0, "score": -1.0}, current=rival, candidate=candidate)
    for evaluation in (later, scored(base=rival, candidate=candidate)):
        assert judge(GateConfig(**gate), evaluation).passed == passed


@pytest.mark.parametrize("name", ["wer", "ppl", "val_loss", "error_rate", "score"])
def test_no_direction_is_guessed_from_a_name(tmp_path, name):
    team = Team(tmp_path, "model", evaluate={"command": "true"})
    with pytest.raises(InputError, match="higher_is_better"):
        load(team.config, [f"retrain.gate.metric={name}"])
    with pytest.raises(InputError, match="higher_is_better"):
        judge(GateConfig(metric=name), scored(base={name: 0.1}, candidate={name: 0.9}))


def test_gain_that_may_be_chance_does_not_pay_for_a_clear_loss():
    figures = {
        "base": {"loss": 2, "exact_match": 1},
        "candidate": {"loss": 1.9999, "exact_match": 0},
    }
    assert not judge(GateConfig(), scored(rows=1, **figures)).passed
    for reach, passed in ((0.1, False), (1e-5, True)):
        differences = {"loss": around(-1e-4, reach), "exact_match": around(-1, 0)}
        assert judge(GateConfig(), scored(differences=differences, **figures)).passed == passed


@pytest.mark.parametrize(
    ("rise", "reach", "passed"),
    [
        (-0.1, 0.1, True),
        (0.05, 0.1, True),
        (0.05, 0.01, False),
        (0.3, 0.5, False),
        (0.3, 0.1, False),
    ],
)
def test_on_the_current_models_rows_a_loss_must_be_unclear_and_below_todays_gain(
    rise, reach, passed
):
    metrics = {"current": {"loss": 1}, "candidate": {"loss": 1 + rise}}
    earlier = Comparison(metrics=metrics, rows=30, differences={"loss": around(rise, reach)})
    evaluation = scored(earlier=earlier, current={"loss": 1}, candidate={"loss": 0.8})
    assert judge(GateConfig(), evaluation).passed == passed
    assert judge(GateConfig(), evaluation, excused=True).passed
    evaluation.earlier_still_held_out = True
    assert judge(GateConfig(), evaluation).passed == (rise < 0.2 or reach > rise)


@pytest.mark.parametrize("count", [2, 3, 5, 6, 20, 300])
def test_interval_is_students(count):
    draw = np.random.RandomState(count)
    new, old = draw.rand(2, count)
    found = difference(*(by_prompt(range(count), side, [1] * count) for side in (new, old)))
    # P(|t| < q) by integrating the density, so that no table is shared with the code.
    q, n = (found.high - found.mean) / ((new - old).std(ddof=1) / count**0.5), count - 1
    t = np.linspace(-q, q, 200001)
    scale = math.exp(math.lgamma((n + 1) / 2) - math.lgamma(n / 2)) / math.sqrt(n * math.pi)
    assert np.trapezoid(scale * (1 + t**2 / n) ** (-(n + 1) / 2), t) == pytest.approx(
        0.95, abs=2e-4
    )
    assert found.mean == pytest.approx((new - old).mean())


def test_copies_of_a_prompt_do_not_narrow_the_interval():
    new, old = [0.1, 0.5, 0.2], [0.3, 0.4, 0.6]
    once, often = (
        difference(*(by_prompt([1, 2, 3] * n, side * n, [1] * 3 * n) for side in (new, old)))
        for n in (1, 50)
    )
    assert dict(often) == pytest.approx(dict(once))


def test_metric_that_was_not_measured_promotes_nothing():
    with pytest.raises(InputError, match='Did you mean "accuracy"'):
        judge(GateConfig(metric="acuracy"), scored(base={"accuracy": 1}, candidate={"accuracy": 1}))


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("retrain.gate.metric=exact-match", 'Did you mean "exact_match"'),
        ("retrain.gate.at_least={acc: 1}", '"acc" is not measured'),
        ("retrain.on_promote=if true; then", "not a complete shell command"),
        ("retrain.on_promote=API_TOKEN=hunter2 ./reload", "would write a secret"),
        ("retrain.webhook=hooks.example/hunter2", "must be a URL"),
        ("evaluate.answer_pattern=a(", "not a regular expression"),
        ("retrain.gate={metric: exact_match, min_rows: 101}", "100 answers are too few"),
        ("retrain.gate.higher_is_better=true", "whose loss is worse"),
        ("data.eval=null", "needs held-out rows"),
        ("data.train=.", "runs would count as new data"),
        ("output=100%", "holds % or a backslash"),
    ],
)
def test_mistakes_are_named_before_anything_runs(tmp_path, monkeypatch, override, said):
    monkeypatch.chdir(tmp_path)
    team = Team(tmp_path, "model", slurm={})
    with pytest.raises(InputError, match=said) as refusal:
        for_series(load(team.config, [override]))
    assert "hunter2" not in str(refusal.value)
