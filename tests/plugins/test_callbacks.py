"""Callbacks hear each event once, and what they ask for holds on all ranks and across a resume."""

import json
import shutil
import subprocess
import sys
import textwrap

import pytest
import yaml

from launcher import events
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs.folder import RunFolder
from launcher.runs.records import StageRecord
from launcher.training import callbacks
from tests.driver import ROOT
from tests.safety.conftest import Desk
from tests.training import runs

HEADER = """\
import json, os, pathlib, signal
here = pathlib.Path(__file__).parent

def note(event):
    with (here / "heard.jsonl").open("a") as file:
        file.write(json.dumps([event.kind, event.step]) + "\\n")

def watch(event):
"""
FIRST_LINE = HEADER.count("\n") + 1


def written(folder, body):
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(HEADER + textwrap.indent(textwrap.dedent(body).strip(), "    "))
    return f"{folder / 'mine.py'}:watch"


def heard(folder):
    return [tuple(json.loads(line)) for line in (folder / "heard.jsonl").read_text().splitlines()]


def run_with(folder, llama, body, **train):
    run = runs.new_run(folder, llama, train=train)
    run.store(run.config().model_copy(update={"callbacks": [written(folder, body)]}), run.plan())
    return run


def config_with(reference, **sections):
    settings = {"model": {"name": "m"}, "data": {"train": "t"}, "callbacks": [reference]}
    return Config(output="run", **settings, **sections)


def delivered(folder, body, *emitted):
    listener, states = callbacks.Callbacks(), {}
    listener.load(config_with(written(folder, body)))
    with events.listening(listener, alone=True):
        for event in emitted:
            events.emit(event)
    return listener.deliver(7, states), states


def test_events_need_no_torch():
    code = "import sys, launcher.events; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_a_callback_may_return_its_request_and_sees_its_state_as_json(tmp_path):
    body = """
        event.state[event.step] = (event.message, len(event.state))
        return "save"
    """
    requests, states = delivered(tmp_path, body, events.Warned(message="careful"))
    assert requests == {"save": "watch"}
    assert states == {"callbacks.0": {"7": ["careful", 0]}}


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("return 'halt'", "watch returned 'halt'"),
        ("return True", "watch returned True"),
        ("event.state['seen'] = {1}", "cannot be saved as JSON"),
        ("raise SystemExit(0)", f"mine.py:{FIRST_LINE}: SystemExit"),
        ("raise MemoryError", "watch raised MemoryError"),
        ("yield", f"mine.py:{FIRST_LINE - 1}: watch is async or yields"),
    ],
)
def test_a_callbacks_mistake_is_named(tmp_path, body, problem):
    with pytest.raises(InputError, match=problem):
        delivered(tmp_path, body, events.Warned(message=""))


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("watch = 3", "is not a function"),
        ("class watch: ...", "is a class"),
        ("def watch(event, run): ...", "mine.py:1: watch cannot be called with one event"),
        ("async def watch(event): ...", "is async"),
    ],
)
def test_what_cannot_take_an_event_is_refused(tmp_path, source, problem):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=problem):
        callbacks.load(config_with(f"{tmp_path / 'mine.py'}:watch"))


def test_a_federated_run_refuses_callbacks(tmp_path):
    config = config_with(written(tmp_path, "pass"), federated={"rounds": 2})
    with pytest.raises(InputError, match="cannot be used in a federated run"):
        callbacks.load(config)


COUNTING = """
    note(event)
    event.state["worst"] = max(event.state.get("worst", float("inf")), 0)
    event.state[event.kind] = event.state.get(event.kind, 0) + 1
    if event.kind == "step" and event.step == 2:
        event.save()
    if event.kind == "step" and event.state["step"] + event.state["evaluated"] == 7:
        event.stop()
"""


@pytest.mark.ranks
def test_a_counting_callback_stops_an_interrupted_run_at_the_same_step(tmp_path, llama):
    unbroken, run = (run_with(tmp_path / name, llama, COUNTING, eval_steps=3) for name in "ab")
    assert runs.train(unbroken, ranks=2)
    assert [one for one in heard(tmp_path / "a") if one[0] != "warned"] == [
        *[("evaluated", 0), ("step", 1), ("step", 2), ("saved", 2)],
        *[("step", 3), ("evaluated", 3), ("saved", 3), ("step", 4)],
        *[("step", 5), ("evaluated", 5), ("saved", 5), ("finished", 5)],
    ]

    assert not runs.train(run, stop_after_lines=3)  # Step 3 is saved, but not yet evaluated.
    with run.metrics.open("a") as file:  # As if the next attempt had been killed just after that.
        file.write(json.dumps({"step": 3, "eval_loss": 1.0}) + "\n")
    assert not runs.train(run, stop_after_lines=6)  # In the step at which the callback stops.
    assert run.checkpoint_steps()[-1] == 5 and not run.adapter.exists()
    assert runs.train(run, ranks=2)
    runs.assert_same_run(run, unbroken)


@pytest.mark.ranks
def test_a_stop_on_hearing_of_a_checkpoint_is_not_forgotten(tmp_path, llama):
    body = """
        if event.kind == "saved" and not (here / "heard.jsonl").exists():
            note(event)
            return "stop"
    """
    run = run_with(tmp_path, llama, body, checkpoint_steps=3)
    assert runs.train(run)
    shutil.move(run.adapter, tmp_path / "first")
    assert runs.train(run)
    assert [line["step"] for line in runs.metrics(run)] == [0, 1, 2, 3, 3]
    assert run.checkpoint_steps() == [3] and run.adapter.exists()


@pytest.mark.ranks
def test_a_stop_before_anything_is_trained_gives_no_result(tmp_path, llama):
    run = run_with(tmp_path, llama, "if event.step == 1: event.stop()")
    with pytest.raises(InputError, match="watch stopped training at step 1, before any weight"):
        runs.train(run)
    assert not run.adapter.exists()


def desk_with(tmp_path, llama, body, **sections):
    desk = Desk(tmp_path, llama)
    written(desk.folder, body)
    settings = yaml.safe_load((desk.folder / "run.yaml").read_text())
    settings |= {"callbacks": ["mine.py:watch"], **sections}
    (desk.folder / "run.yaml").write_text(yaml.safe_dump(settings))
    return desk, RunFolder(desk.folder / "run")


@pytest.mark.ranks
def test_a_stopped_run_is_complete_and_goes_through_its_later_stages(tmp_path, llama):
    desk, run = desk_with(tmp_path, llama, "note(event)\nif event.step == 2: event.stop()")
    now = json.loads(desk.give("submit run.yaml --json").out)
    assert (now["state"], now["step"], now["stage"]) == ("completed", 2, "evaluate")
    train = next(stage for stage in now["stages"] if stage["name"] == "train")
    assert train["reason"] == "the callback watch ended it at step 2"

    # As if the job had been killed between publishing and saying so.
    run.write("train", StageRecord(state="running", attempts=run.record("train").attempts))
    assert "already done" in desk.give("submit run.yaml").err
    # Neither the checks nor the evaluate stage have called it.
    assert [one for one in heard(desk.folder) if one[0] != "warned"] == [
        *[("evaluated", 0), ("step", 1), ("step", 2)],
        *[("evaluated", 2), ("saved", 2), ("finished", 2)],
    ]


@pytest.mark.ranks
@pytest.mark.parametrize("kind", ["step", "finished"])
def test_an_exception_fails_the_run_once_and_shows_its_line(tmp_path, llama, kind):
    body = f"if event.kind == {kind!r}: raise OSError('Connection reset by peer')"
    sections = {"merge": False, "evaluate": False, "engine": {"ranks_per_node": 2}}
    desk, run = desk_with(tmp_path, llama, body, **sections)
    done = desk.give("submit run.yaml --json")
    now = json.loads(done.out)
    assert (done.code, now["state"], len(now["attempts"])) == (1, "failed", 1)
    assert f"mine.py:{FIRST_LINE}: OSError: Connection reset by peer\n    {body}" in now["error"]
    assert run.adapter.exists() == (kind == "finished")
    if kind == "finished":
        desk.succeed("submit run.yaml")


@pytest.mark.ranks
def test_check_imports_a_callback_and_shows_the_line_that_fails(tmp_path, llama):
    desk, _ = desk_with(tmp_path, llama, "pass")
    (desk.folder / "mine.py").write_text("\nimport not_installed\n")
    done = desk.give("check run.yaml")
    assert done.code == 2
    assert "run.yaml:" in done.err and "mine.py:2: ModuleNotFoundError" in done.err
