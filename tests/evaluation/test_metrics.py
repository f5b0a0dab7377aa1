from pathlib import Path

import pytest

from launcher.config.series import Command
from launcher.data.matching import matches
from launcher.errors import InputError, RunError
from launcher.evaluation.command import measure
from launcher.evaluation.results import Scores
from launcher.evaluation.stage import make_comparable
from launcher.evaluation.subjects import Subject

NUMBER = r"#### *(-?\d+)"


@pytest.mark.parametrize(
    ("given", "expected", "pattern", "right"),
    [
        (" blue\n", "blue", None, True),
        ("Blue", "blue", None, False),
        ("2 + 2\n#### 4", "Twice two.\n####4", NUMBER, True),
        ("#### 5 no, #### 4", "4", NUMBER, True),
        ("4", "#### 4", NUMBER, False),
        ("no idea", "no idea", NUMBER, False),
        ("so 3, then 12", "12 apples", r"\d+", True),
    ],
)
def test_answers_match_whole_or_by_the_last_match(given, expected, pattern, right):
    assert matches(given, expected, pattern) == right


def compared(current, candidate):
    """The current model's loss, where the candidate's rows have 10 trained tokens."""
    usual = {"metrics": {"loss": 1.0}, "rows": [1, 2], "count": 10}
    scores = {"current": Scores(**usual | current), "candidate": Scores(**usual | candidate)}
    make_comparable(scores)
    return scores["current"].metrics["loss"]


def test_losses_compare_by_their_sum_unless_rows_are_cut_differently():
    assert compared({"count": 15}, {}) == 1.5
    assert compared({"cut": True}, {"cut": True}) == 1.0


@pytest.mark.parametrize(
    ("current", "candidate"),
    [({"rows": [1, 3]}, {}), ({"count": 15, "cut": True}, {}), ({"count": 15}, {"cut": True})],
)
def test_rows_that_are_cut_differently_are_not_compared(current, candidate):
    with pytest.raises(InputError, match="cuts the held-out rows differently for the current"):
        compared(current, candidate)


def measured(folder, command):
    subject = Subject("base", None, None, Path("/a model"))
    scores = Scores()
    measure(Command(run=command, folder=folder), "base", subject, folder / "rows", [], scores)
    return scores.metrics


def test_command_may_chatter_before_its_nested_result(tmp_path):
    (tmp_path / "result").write_text('{"old": 1}\n{\n "gsm8k": {\n  "em": 0.5, "alias": "x"}\n}\n')
    command = '[ "$LAUNCHER_MODEL" = "/a model" ]; echo "{loading"; cat result'
    assert measured(tmp_path, command) == {"gsm8k/em": 0.5}


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("""false | cat; echo '{"a": 1}'""", "exited with 1"),
        ("echo done", "does not end with a JSON object"),
        ("""echo '{"a": NaN}'""", "not finite"),
    ],
)
def test_command_without_a_sound_result_is_a_failure(tmp_path, command, said):
    with pytest.raises(RunError, match=said):
        measured(tmp_path, command)
