"""What a series does about bad data and lost files, from the command line and with real runs."""

import json
import shutil
import stat

import pytest

from launcher.cli.app import main
from launcher.retrain import snapshot
from tests import tiny
from tests.series.nightly import Nightly, losses, rows

pytestmark = pytest.mark.ranks

QUICK = {"steps": 2}


@pytest.fixture(scope="module")
def promoted(tmp_path_factory, llama):
    series = Nightly(tmp_path_factory.mktemp("promoted"), llama)
    series.write("nature", rows("nature", range(100, 200)))
    series.write("food", rows("food", range(100, 128)))
    assert series.retrain()["outcome"] == "promoted"
    return series


@pytest.fixture
def series(promoted, tmp_path, llama):
    """A copy, so every test shows too that a series can be moved."""
    shutil.copytree(promoted.folder, tmp_path / "copy", symlinks=True)
    copy = Nightly(tmp_path / "copy", llama)
    copy.news()
    return copy


def test_verdict_gives_its_rows_and_the_interval_of_plain_transformers_losses(promoted, llama):
    from launcher.data.cache import Prepared
    from launcher.runs.folder import RunFolder

    run, verdict = RunFolder(promoted.output / "run-0001"), promoted.verdict()
    held_out = Prepared(run.plan().data.cache).eval
    places = (held_out.origin(i).rpartition(":") for i in range(len(held_out)))
    records = [
        json.loads((run.path / file).read_text().splitlines()[int(line) - 1])
        for file, _, line in places
    ]
    new, old = losses(run.merged, records), losses(llama, records)
    gaps = [(ours - theirs) * n for (ours, n), (theirs, _) in zip(new, old, strict=True)]
    interval = verdict["interval"]
    assert verdict["rows"] == len(records) >= 20
    assert interval["mean"] == pytest.approx(sum(gaps) / sum(n for _, n in new), abs=1e-5)
    assert interval["low"] < interval["mean"] < interval["high"] < 0
    (notified,) = promoted.news()
    assert f"on {len(records)} rows" in notified["text"] and "95% interval" in notified["text"]


def test_half_written_file_is_held_and_too_few_rows_are_refused(series):
    series.write("nature", rows("nature", range(100, 110)))
    for _ in range(2):
        held = series.retrain("retrain.min_new_rows=5", code=1)
        assert (held["action"], series.events()) == ("held", ["held"])
    assert "has lost 90 of the 128 rows that run-0001 had" in held["text"]
    (error,) = series.retrain("--accept", code=2)["errors"]
    assert "needs 20" in error and "retrain.gate.min_rows" in error
    assert (series.events(), series.current()) == (["failed"], "run-0001")
    assert [path.name for path in series.output.glob("run-*")] == ["run-0001"]


def test_model_that_forgets_a_removed_topic_is_rejected_until_that_is_accepted(series):
    series.file("food").unlink()  # 22% of the rows, so nothing is held
    assert series.retrain()["outcome"] == "rejected"
    today, earlier = series.verdict()["checks"]
    assert today["passed"] and not earlier["passed"]
    assert "that the current model was promoted on" in earlier["text"]
    assert series.retrain()["action"] == "unchanged"
    accepted = series.retrain("--accept")
    assert (accepted["action"], accepted["current"]) == ("continued", "run-0002")


def test_first_model_is_rolled_back_to_the_base_and_promotions_are_held(series, llama):
    series.give("rollback models")
    assert (series.output / "current" / "merged").resolve() == llama
    assert series.retrain()["action"] == "unchanged"
    series.write("stone", rows("stone", [100]))
    assert series.retrain()["outcome"] == "held"
    assert series.status()["holding"] and series.status()["current"] is None
    assert series.retrain("--accept")["current"] == "run-0002"
    assert series.events() == ["rolled back", "held", "promoted"]
    assert (series.output / ".base/promote.log").read_text() == "rolled back\n"


def test_deleted_link_is_restored_before_a_worse_model_is_judged(series):
    (series.output / "current").unlink()
    series.configure(train=QUICK, retrain={"keep": 1})
    assert series.retrain()["outcome"] == "rejected"
    assert (series.current(), series.events()) == ("run-0001", ["repaired", "rejected"])
    assert (series.output / "current/merged/model.safetensors").exists()


def test_deleted_model_is_told_and_trained_again(series):
    shutil.rmtree(series.output / "run-0001")
    assert series.retrain()["text"] == "Started run-0002: the model of run-0001 was lost."
    assert (series.current(), series.events()) == ("run-0002", ["failed", "promoted"])


@pytest.mark.parametrize("spare", [True, False])
def test_lost_history_is_put_together_again(series, spare):
    before = series.status()["history"]
    (series.output / "series.json").write_text('{"format": 2, "ru')
    (series.output / "current").unlink()
    if not spare:
        shutil.rmtree(series.output / ".spare")
    assert series.status()["history"] == before
    assert series.retrain()["action"] == "unchanged"
    assert (series.current(), series.events()) == ("run-0001", ["repaired", "repaired"])
    assert [path.read_text() for path in series.output.glob(".*.damaged")] == ['{"format": 2, "ru']


def test_series_that_cannot_go_on_tells_why(series):
    series.retrain("train.stepz=1 retrain.keep=none", code=2)
    (series.output / "series.json").write_text('{"format": 99}')
    series.retrain(code=2)
    first, second = series.news()
    assert "train.stepz" in first["text"] and "newer launcher" in second["text"]
    assert first["event"] == second["event"] == "failed"


def test_moved_series_resumes_its_killed_run_and_counts_new_rows(series):
    series.write("stone", rows("stone", range(100, 130)))
    record = series.output / "run-0002/state/train.json"
    series.give(
        "retrain run.yaml",
        -9,
        kill_when=lambda: record.exists() and "running" in record.read_text(),
    )
    series.output = series.output.rename(series.folder / "moved")
    series.configure(output="moved", retrain={"min_new_rows": 100})
    assert (done := series.retrain())["action"] == "continued" and done["outcome"]
    series.write("stone", rows("stone", range(100, 135)))
    assert series.retrain()["text"].startswith("5 rows are new")
    series.output = series.output.rename(series.folder / "moved-again")
    assert json.loads(series.give("evaluate moved-again --json").out)["rows"] >= 20


def test_users_metric_needs_a_direction_and_may_be_given_for_each_row(series):
    script = series.folder / "wer.py"
    script.write_text(
        "import json, os\n"
        "wer = 0.9 if os.environ['LAUNCHER_ROLE'] == 'candidate' else 0.1\n"
        "rows = open(os.environ['LAUNCHER_ROWS'])\n"
        "print(json.dumps({'wer': [wer + n % 2 * wer / 10 for n, _ in enumerate(rows)]}))\n"
    )
    series.configure(
        train=QUICK, evaluate={"command": "python3 wer.py"}, retrain={"gate": {"metric": "wer"}}
    )
    assert "higher_is_better" in series.retrain(code=2)["errors"][0]
    assert series.retrain("retrain.gate.higher_is_better=false")["outcome"] == "rejected"
    verdict = series.verdict()
    assert verdict["interval_of"] == "wer" and 0.8 < verdict["interval"]["low"] < 0.84


def test_gate_scores_the_merged_model_and_not_the_adapter(tmp_path, llama):
    """In bfloat16, an update this small is rounded away."""
    series = Nightly(tmp_path, llama, merge={"dtype": "bfloat16"})
    series.configure(data={"eval": "held_out.jsonl", "eval_size": None}, train=QUICK)
    series.write("nature", rows("nature", range(100, 124)))
    records = rows("nature", range(200, 220))
    tiny.write_jsonl(tmp_path / "held_out.jsonl", records)
    series.retrain()
    from transformers import AutoModelForCausalLM

    merged = AutoModelForCausalLM.from_pretrained(series.output / "run-0001/merged").float()
    merged.save_pretrained(tmp_path / "widened")
    served = losses(tmp_path / "widened", records)
    expected = sum(loss * n for loss, n in served) / sum(n for _, n in served)
    assert series.verdict()["candidate"] == pytest.approx(expected, abs=1e-5)
    assert abs(series.status()["eval_loss"] - expected) > 1e-4


def test_warnings_of_a_quiet_retrain_reach_status_report_and_outcome_and_data_stays_private(series):
    series.configure(train=QUICK, data={"max_length": 60}, evaluate={"generate": 2})
    series.write("stone", [{"prompt": "Tell me all.", "completion": "word " * 40}])
    for file in series.folder.glob("data/*"):
        file.chmod(0o600)
    assert "truncated" not in series.give("retrain run.yaml --quiet").err
    (warning,) = (one for one in series.status()["warnings"] if one.startswith("Rows truncated"))
    assert f"{series.file('stone')}:1" in warning
    (notified,) = series.news()
    assert warning in notified["warnings"] and warning in notified["text"]
    series.give("report models")
    assert "Rows truncated" in (series.output / "report.html").read_text()

    run = series.output / "run-0002"
    copies = [path for path in (run / "data").rglob("*") if path.is_file() and path.stat().st_size]
    copies += [series.output / "report.html", *run.glob("state/**/evaluation.json")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in copies} == {0o600}
    assert stat.S_IMODE((run / "merged/model.safetensors").stat().st_mode) == 0o644


def test_file_that_is_replaced_during_a_retrain_is_looked_at_again(series, monkeypatch, capsys):
    take = snapshot.take

    def replacing(*arguments):
        short = tiny.write_jsonl(series.folder / "new", rows("nature", range(1000, 1010)))
        short.replace(series.file("nature"))
        return take(*arguments)

    series.write("nature", rows("nature", range(100, 201)))
    monkeypatch.setattr(snapshot, "take", replacing)
    with pytest.raises(SystemExit):
        main(["retrain", str(series.folder / "run.yaml"), "--json"])
    assert "has lost 100 of the 128 rows" in json.loads(capsys.readouterr().out)["text"]


def test_ruined_export_is_rejected_though_the_metric_ties(series):
    series.configure(evaluate={"command": "echo '{\"score\": 0}'"})
    series.configure(retrain={"gate": {"metric": "score", "higher_is_better": True}})
    for topic, count in (("nature", 100), ("food", 28)):
        series.write(
            topic, [r | {"completion": "null"} for r in rows(topic, range(100, 100 + count))]
        )
    assert series.retrain()["outcome"] == "rejected"
    *today, earlier = series.verdict()["checks"]
    assert all(check["passed"] for check in today) and "promoted on, loss is" in earlier["text"]
    assert series.verdict()["interval_of"] == "loss"


def test_current_model_is_not_scored_on_rows_that_it_was_trained_on(series):
    known, new = rows("nature", range(100, 130)), rows("food", range(500, 520))
    tiny.write_jsonl(series.folder / "held_out.jsonl", known + new)
    series.configure(data={"eval": "held_out.jsonl", "eval_size": None})
    series.retrain()
    assert 20 < series.verdict()["rows"] < 35


def test_rejection_on_rows_that_only_the_current_model_knows_says_so(series):
    tiny.write_jsonl(series.folder / "held_out.jsonl", rows("nature", range(100, 130)))
    series.configure(data={"eval": "held_out.jsonl", "eval_size": None}, train={"steps": 20})
    assert series.retrain()["outcome"] == "rejected"
    assert "the current model was trained on" in series.news()[-1]["text"]
    assert series.retrain("--accept")["outcome"] == "promoted"


def test_killed_run_that_has_lost_its_snapshot_gives_way_to_a_new_one(series):
    series.write("stone", rows("stone", range(100, 130)))
    series.give("retrain run.yaml", -9, kill_when=(series.output / "run-0002/metrics.jsonl").exists)
    shutil.rmtree(series.output / "run-0002/data")
    assert series.retrain()["text"].startswith("Started run-0003: run-0002 cannot go on")


def test_damaged_adapter_is_not_served_and_a_failed_hook_is_owed(series):
    series.configure(retrain={"on_promote": "test -e ready"})
    (series.output / "run-0001/adapter/adapter_model.safetensors").write_bytes(b"")
    assert "on_promote exited with 1" in series.retrain(code=1)["errors"][0]
    assert "on_promote exited with 1" in series.retrain(code=1)["errors"][0]
    (series.folder / "ready").touch()
    assert series.retrain()["outcome"] == "promoted"
    assert (series.output / "current/adapter/adapter_model.safetensors").stat().st_size
    assert series.events() == ["failed", "failed", "failed", "failed", "promoted"]


def test_series_moves_together_with_its_base(tmp_path, llama):
    def project(name):
        return Nightly(tmp_path / name, "./base", merge=False, train={"steps": 9})

    series = project("here")
    shutil.copytree(llama, series.folder / "base")
    series.write("nature", rows("nature", range(100, 200)))
    series.retrain()
    series.folder.rename(tmp_path / "there")
    series = project("there")
    assert series.retrain("train.steps=20")["outcome"] == "promoted"
    for _ in range(2):
        series.give("rollback models")
    series.folder.rename(tmp_path / "yonder")
    series = project("yonder")
    series.news()
    series.retrain()
    assert (series.output / "current/merged").resolve() == series.folder / "base"
    assert "repaired" in series.events()
