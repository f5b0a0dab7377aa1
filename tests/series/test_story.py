import json

import pytest

from tests.series.story import OTHERS

pytestmark = pytest.mark.slurm


def test_cron_fires_the_first_retrain_though_the_path_is_odd(story):
    assert story.first == "run-0001"
    verdict = story.team.history()[0]["verdict"]
    assert verdict["candidate"] < verdict["incumbent"]
    assert "of the base model" in verdict["checks"][0]["text"]


def test_schedule_leaves_other_entries_alone(story):
    nightly, replaced, removed = story.tables
    assert nightly.startswith(OTHERS + "0 2 * * * ")
    assert replaced == nightly.replace("0 2 * * *", "@reboot")
    assert removed == OTHERS


def test_half_a_line_is_no_change_and_queues_nothing(story):
    assert (story.unchanged["action"], story.queued_needlessly, story.quiet) == ("unchanged", 0, "")


def test_ten_calls_at_once_queue_one_run(story):
    assert sorted(story.ten) == ["started", *["under way"] * 9]
    stages = ["evaluate", "merge", "promote", "train"]
    assert story.queued_by_ten == [f"run-0002-{stage}" for stage in stages]


def test_more_data_is_promoted_from_a_snapshot_of_whole_rows(story):
    assert story.second == "run-0002"
    (snapshot,) = story.team.output.glob("run-0002/data/source-0/*")
    numbers = [int(json.loads(line)["prompt"][:3]) for line in snapshot.read_text().splitlines()]
    assert numbers == [*range(100, 133), *range(200, 264)]


def test_shuffled_answers_are_rejected_and_cron_mails_only_the_promotion(story):
    entry = story.team.history()[2]
    assert (entry["outcome"], story.after_rejection) == ("rejected", "run-0002")
    assert entry["verdict"]["incumbent"] == story.team.history()[1]["verdict"]["candidate"]
    assert entry["verdict"]["candidate"] > entry["verdict"]["incumbent"]
    (line,) = story.mail.splitlines()
    assert "run-0002 was promoted: loss is" in line


def test_next_retrain_resumes_a_killed_run_without_training_again(story):
    assert story.when_killed == "run-0002"
    assert story.recovery["text"] == "Resumed run-0003 at evaluate."
    assert len(list(story.team.output.glob("run-0003/logs/train.attempt-*.rank-0.log"))) == 1


def test_rollback_is_not_undone_and_each_outcome_is_notified_once(story):
    team = story.team
    assert (story.after_rollback["action"], team.current()) == ("unchanged", "run-0001")
    reloads = ["promoted run-0001", "promoted run-0002", "rolled back run-0001"]
    assert team.written("reloads") == reloads
    assert team.notifications() == [
        ("promoted", "run-0001"),
        ("promoted", "run-0002"),
        ("failed", "run-0003"),
        ("rejected", "run-0003"),
        ("rolled back", "run-0002"),
    ]
    status = team.status()
    assert (status["state"], status["current"]) == ("completed", "run-0001")
    assert [run["outcome"] for run in status["history"]] == ["promoted", "rolled back", "rejected"]
    assert "is a series of runs" in team.cli("submit", team.config, code=2)
