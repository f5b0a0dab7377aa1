"""What users' rewards are given, and what is said when they fail."""

import re
import textwrap

import numpy as np
import pytest

from launcher.config.loading import load
from launcher.data import questions
from launcher.data.cells import BadRow
from launcher.data.ledger import Ledger
from launcher.errors import InputError
from launcher.tasks.advantages import GroupRewards
from launcher.tasks.grpo_spec import GrpoSpec
from launcher.tasks.rewards import AnswerGroup, Scored, Scorer
from tests import tiny
from tests.objectives import cases
from tests.training import runs

ROWS = [{"prompt": "Add 1 and 2", "answer": "3", "level": level} for level in (1, 2)]


def scored(folder, source="", rows=ROWS, texts=("3", "It is 4."), **task):
    (folder / "mine.py").write_text("import asyncio, re, time\n" + textwrap.dedent(source))
    task = {"type": "grpo", "rewards": ["mine.py:mine"], "reward_timeout": "1s"} | task
    (folder / "run.yaml").write_text(
        f"{{output: run, model: {{name: m}}, data: {{train: t}}, task: {task}}}"
    )
    groups = [
        AnswerGroup(f"t:{line}", questions.parse(row, {}).for_rewards, [*texts], [[1], [2, 3]])
        for line, row in enumerate(rows, 1)
    ]
    found = Scorer(load(folder / "run.yaml").config, None).score(groups, 4, 9)
    return [one.by_reward for one in found]


def test_a_function_gets_what_trl_gives_it(tmp_path):
    source = """
    def mine(prompts, completions, completion_ids, answer, trainer_state, log_extra, **others):
        log_extra("seen", completions)
        assert (completion_ids, answer, trainer_state.global_step) == ([[1], [2, 3]], ["3"] * 2, 4)
        assert others.keys() == {"level", "log_metric"}
        if others["level"] == [1, 1]:
            return [prompts == ["Add 1 and 2"] * 2, completions[1] == "It is 4."]
        turns = [(one["role"], one["content"]) for one in prompts[0] + completions[0]]
        return [turns == [("user", "Hi"), ("assistant", "3")], None]
    """
    rows = [ROWS[0], ROWS[1] | {"prompt": [{"role": "user", "content": "Hi"}]}]
    assert scored(tmp_path, source, rows) == [[[1, 1]], [[1, None]]]


def test_async_calls_wait_together(tmp_path):
    source = """
    arrived = []
    async def mine(completions, level):
        arrived.append(level)
        while len(arrived) < 2:
            await asyncio.sleep(0)
        return level
    """
    assert scored(tmp_path, source) == [[[1, 1]], [[2, 2]]]


def test_the_built_in_rewards(tmp_path):
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "So 4"}]
    rows = [ROWS[0], {"messages": chat}, {"question": "?", "Solution": 4}, {"prompt": "?"}]
    options = {"answer_pattern": "[0-9]+", "format_pattern": "It.*"}
    found = scored(tmp_path, rows=rows, rewards=["exact_match", "format"], **options)
    assert found == [[own, [0, 1]] for own in ([1, 0], [0, 1], [0, 1], [None, None])]


@pytest.mark.parametrize(
    ("kind", "body", "said"),
    [
        ("", "1 / 0", r"mine.py:4: ZeroDivisionError.*\n    1 / 0\nThat was on the row t:2"),
        ("async ", "raise KeyError", r"mine.py:4: KeyError.*\n.*\nThat was on the row t:2"),
        ("", "return [float('nan'), 0]", r"mine.py:2: mine must return finite .* on the row t:2"),
        ("", "return 1.0", r"mine.py:2: mine must return a list .* returned 1.0 on the row t:2"),
        ("", "return [1]", r"for each of its 2 answers, but returned \[1\] on the row t:2"),
        ("", "time.sleep(99)", r"mine.py:4: mine has not returned .* row t:2.\n    time.sleep"),
        ("", "re.match('(a+)+b', 'a' * 99)", r"mine.py:4: mine has not returned .* row t:2"),
        ("async ", "await asyncio.sleep(99)", r"mine.py:4: mine has not returned .* row t:2"),
        ("", "try: time.sleep(99)\n        except: pass", r"mine.py:4: mine has not returned"),
    ],
)
def test_a_failure_names_the_row_and_the_users_line(kind, body, said, tmp_path):
    source = (
        f"{kind}def mine(level, **_):\n    if level[0] == 2:\n        {body}\n    return [0, 1]"
    )
    with pytest.raises(InputError) as error:
        scored(tmp_path, source)
    assert re.search(said, error.value.problems[0]), error.value.problems


@pytest.mark.ranks
def test_all_ranks_save_and_stop_with_the_error_of_one(tmp_path):
    base = cases.policy(tmp_path / "base")
    (tmp_path / "bad.py").write_text(
        "def bad(number, **_):\n    return [1 / (n - 3) for n in number]"
    )
    task = {"rewards": [f"{tmp_path}/bad.py:bad"], "reward_weights": []}
    run = cases.grpo_run(tmp_path, base, task, {"batch_size": 2})
    with pytest.raises(Exception, match=r"(?s)bad.py:2: ZeroDivisionError.*train.jsonl:4"):
        runs.train(run, "ddp", 2)
    assert run.checkpoint_steps() == [1]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def mine(completions, answer): return [a == b for a, b in zip(completions, answer)]", ""),
        ("def mine(completions): return [1 for _ in completions]", "what it gives junk"),
        ("def mine(completions): return [None for _ in completions]", "applies to none"),
        (
            "def mine(completions): return [int(one) for one in completions]",
            "mine.py:1: ValueError",
        ),
        ("def mine(completion_ids): return [1 / len(ids) for ids in completion_ids]", ""),
        ("def mine(answers): pass", 'no such column. Did you mean "answer"?'),
    ],
)
def test_rewards_are_tried_before_the_queue(source, said, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    task = {"type": "grpo", "rewards": [f"{tmp_path}/mine.py:mine"]}
    run = runs.new_run(tmp_path, tiny.model(tmp_path / "base"), ROWS, ROWS, task=task)
    try:
        found = run.config().task.warnings(run.config(), run.plan())
    except InputError as error:
        found = error.problems
    assert len(found) == bool(said) and said in "".join(found)


def test_built_in_rewards_leave_no_column_unnamed_and_no_answer_out_of_reach(tmp_path):
    ledger, row = Ledger(), {"question": "Why?", "answer": "Because " * 9, "level": 1}
    questions.parse(row, {}, ledger, all_are_read=False)
    assert ledger.unused == {"level"}
    with pytest.raises(BadRow, match="hold the question's options"):
        questions.parse(row | {"A": "yes", "B": "no"}, {}, all_are_read=False)
    run = runs.new_run(tmp_path, tiny.model(tmp_path / "base"), [row], [row], task={"type": "grpo"})
    [said] = run.config().task.warnings(run.config(), run.plan())
    assert "whole answers of about 73 tokens" in said


def test_equal_rewards_have_no_advantage_and_unscored_answers_are_left_out():
    groups = [Scored([[0.1, 0.1, 0.1]]), Scored([[None, 1.0, 3.0]]), Scored([[None] * 3])]
    rewards = GroupRewards(groups, GrpoSpec(type="grpo"))
    apart = 1 / (2**0.5 + 1e-4)
    np.testing.assert_array_equal(rewards.advantages, [[0, 0, 0], [0, -apart, apart], [0, 0, 0]])
    assert rewards.figures["flat_groups"] == 2 / 3
    assert rewards.parts["reward"].mean() == pytest.approx(4.3 / 5)
