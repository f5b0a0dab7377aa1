import pytest

from launcher.config.loading import load
from launcher.config.series import Gate
from launcher.errors import InputError
from launcher.evaluation.results import Evaluation
from launcher.series.gate import judge
from launcher.series.settings import for_series
from tests.series.team import Team


def scored(**metrics):
    return Evaluation(models={}, metrics=metrics, rows=1, answered=0, samples=[], gpu_seconds=0)


@pytest.mark.parametrize(
    ("gate", "loss", "score", "passed"),
    [
        ({}, 1.0, 0.0, True),
        ({}, 1.0001, 1.0, False),
        ({"margin": 0.1}, 1.1, 0.0, True),
        ({"margin": 0.1}, 1.11, 0.0, False),
        ({"margin": -0.1}, 0.95, 1.0, False),
        ({"metric": "score"}, 9.0, 0.58, True),
        ({"metric": "score"}, 0.1, 0.57, False),
        ({"metric": "score", "margin": 0.01}, 9.0, 0.57, True),
        ({"metric": "score", "higher_is_better": False}, 9.0, 0.57, True),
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
        assert judge(Gate(**gate), evaluation).passed == passed


def test_metric_that_was_not_measured_promotes_nothing():
    with pytest.raises(InputError, match='Did you mean "accuracy"'):
        judge(Gate(metric="acuracy"), scored(base={"accuracy": 1}, candidate={"accuracy": 1}))


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("retrain.gate.metric=exact-match", 'Did you mean "exact_match"'),
        ("retrain.gate.at_least={acc: 1}", '"acc" is not measured'),
        ("retrain.on_promote=if true; then", "not a complete shell command"),
        ("retrain.on_promote=API_TOKEN=hunter2 ./reload", "would write a secret"),
        ("retrain.webhook=hooks.example/hunter2", "must be a URL"),
        ("evaluate.answer_pattern=a(", "not a regular expression"),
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
