"""The public names, called from this process as from a notebook that has torch loaded."""

import contextlib
import gc
import io
import logging
import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from datasets import Dataset

import launcher
from launcher.runs import locks
from launcher.runs.folder import RunFolder
from launcher.runs.records import Fault, StageRecord, Submission
from tests import tiny
from tests.testbed import wait_until

_IMPORTS = """
import gc, logging, os, signal, sys
def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return dict(os.environ), handlers, gc.get_freeze_count(), logging.root.handlers[:], sys.stdout
before = state()
import launcher
print(*(name for name in sys.modules if name.startswith(("launcher.", "pydantic"))))
for name in launcher.__all__:
    getattr(launcher, name)
print(*{"torch", "transformers", "datasets", "numpy", "typer"} & set(sys.modules))
assert state() == before
"""


def test_the_import_loads_nothing_and_the_names_nothing_heavy():
    done = subprocess.run([sys.executable, "-c", _IMPORTS], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("\n\n", "")
    assert not hasattr(launcher, "sumbit")


def host_state():
    return {
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "streams": (sys.stdin, sys.stdout, sys.stderr, sys.excepthook, sys.unraisablehook),
        "directory": Path.cwd(),
        "imports": (sys.path[:], sys.meta_path[:]),
        "collector": (gc.isenabled(), gc.get_freeze_count()),
        "logging": (logging.root.level, logging.root.handlers[:], warnings.filters[:]),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "random": torch.get_rng_state().tolist(),
        "children": {child.pid for child in psutil.Process().children()},
    }


@contextlib.contextmanager
def notebook():
    """Its streams have no file descriptors, and it must be left as it was."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        with contextlib.redirect_stderr(io.StringIO()) as err:
            gc.unfreeze()  # What earlier commands froze in this process dies meanwhile.
            before = host_state()
            yield err
            assert host_state() == before
        assert not out.getvalue()


def interrupt_when(condition):
    def press_ctrl_c():
        wait_until(condition, "the moment for Ctrl-C")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press_ctrl_c, daemon=True).start()


@pytest.fixture
def ctrl_c():
    """A shell's background job ignores it."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


def test_a_mistake_is_an_input_error_also_in_a_thread(tmp_path, llama):
    config = {"output": tmp_path / "run", "model": {"name": llama}, "data": {"train": "a.jsonl"}}
    with notebook(), ThreadPoolExecutor(1) as thread:
        error = thread.submit(launcher.submit, config, {"train.step": 2}).exception()
    assert isinstance(error, launcher.InputError)
    assert error.problems[0].startswith("overrides: train.step: is not a known key.")
    with pytest.raises(launcher.InputError, match="is not a run folder"):
        launcher.Run(tmp_path / "run")
    with pytest.raises(launcher.InputError, match="2 times, not 1"):
        launcher.merge(["a", "b"], weights=[1])


def test_waiting_ends_with_the_runs_outcome_or_the_timeout(tmp_path, ctrl_c):
    folder = RunFolder(tmp_path)
    folder.write("submission", Submission(stages=["train"]))
    folder.write("train", StageRecord(state="running"))
    run = launcher.Run(tmp_path)
    with locks.working(folder), notebook() as said:
        with pytest.raises(TimeoutError, match="is still running"):
            run.wait(timeout=0)
        interrupt_when(lambda: "train: running" in said.getvalue())
        with pytest.raises(KeyboardInterrupt):
            run.wait()
        assert run.status().state == "running"
        assert (run.metrics(), run.adapter, run.merged, run.model) == ([], None, None, None)
    fault = Fault(kind="error", message="the loss is NaN", advice="Lower the rate.", log="a.log")
    folder.write("train", StageRecord(state="failed", fault=fault))
    with pytest.raises(launcher.RunError, match=r"train: the loss is NaN\nLower the rate.\nSee"):
        run.wait()
    assert run.cancel().state == "failed"


_PLUGINS = """
import pathlib, time

def keep(row):
    return row

def obey(event):
    folder = pathlib.Path(__file__).parent
    if event.kind == "step" and (folder / "dawdle").exists():
        time.sleep(0.5)
    if event.kind == "step" and (folder / "fail").exists():
        raise ValueError("as ordered")
"""


@pytest.fixture
def plugin(tmp_path):
    """Its callback slows training down for as long as a test needs to stop it."""
    (tmp_path / "dawdle").touch()
    (tmp_path / "mine.py").write_text(_PLUGINS)
    return tmp_path / "mine.py"


def has_trained(folder):
    return folder.metrics.exists() and '"loss"' in folder.metrics.read_text()


@pytest.mark.ranks
@pytest.mark.slow
def test_submit_raises_if_its_run_is_cancelled_or_fails(tmp_path, llama, plugin):
    config = {
        "output": tmp_path / "run",
        "model": {"name": llama},
        "data": {"train": Dataset.from_list(tiny.rows(8)), "cache": tmp_path / "cache"},
        "train": {"steps": 500, "batch_size": 4},
        "callbacks": [f"{plugin}:obey"],
    }
    with notebook(), ThreadPoolExecutor(1) as thread:
        submitting = thread.submit(launcher.submit, config)
        wait_until(lambda: has_trained(RunFolder(tmp_path / "run")), "the first step")
        assert launcher.Run(tmp_path / "run").cancel().state == "stopped"
        with pytest.raises(launcher.RunError, match="stopped in train: cancelled"):
            submitting.result()
    (tmp_path / "fail").touch()
    with pytest.raises(launcher.RunError, match=r"failed in train: .*mine.py:12: ValueError: as"):
        launcher.submit(tmp_path / "run" / "config.yaml", quiet=True)


@pytest.mark.ranks
def test_a_run_on_a_dataset_resumes_after_ctrl_c_and_is_merged_and_scored(
    tmp_path, llama, plugin, ctrl_c
):
    def config():
        rows = Dataset.from_list(tiny.rows(60)).shuffle(seed=0)
        data = {"train": rows.select(range(48)), "eval_size": 4, "cache": tmp_path / "cache"}
        return {
            "output": tmp_path / "run",
            "model": {"name": llama},
            "data": data | {"transform": f"{plugin}:keep"},
            "train": {"steps": steps, "batch_size": 4},
            "callbacks": [f"{plugin}:obey"],
        }

    steps, folder = 40, RunFolder(tmp_path / "run")
    held_out = Dataset.from_list(tiny.rows(3, seed=5))
    first, again, started = config(), config(), []

    def trains():
        started[:] = set(psutil.Process().children(recursive=True)) - others
        return has_trained(folder)

    others = set(psutil.Process().children(recursive=True))
    with notebook():
        interrupt_when(trains)
        with pytest.raises(KeyboardInterrupt):
            launcher.submit(first)
        assert started
        assert not [process for process in started if process.is_running()]
        stopped = launcher.Run(folder.path).status()
        assert stopped.state == "stopped"
        assert 0 < stopped.step < steps

        (tmp_path / "dawdle").unlink()
        run = launcher.submit(again)
        assert run.status().state == "completed"
        assert run.status().attempts[-1].from_step == stopped.step
        assert [line["step"] for line in run.metrics() if "loss" in line] == [*range(1, steps + 1)]
        assert (run.adapter, run.merged) == (folder.adapter, None)

        plugin.unlink()
        scores = launcher.evaluate(run, {"data.eval": held_out, "evaluate.generate": 0})
        assert scores.rows == 3
        assert scores.metrics["candidate"]["loss"] < scores.metrics["base"]["loss"]

        merged = launcher.merge(run)
        assert (merged.state, merged.skipped, Path(merged)) == ("completed", False, run.merged)
        assert launcher.merge(run.path, quiet=True).skipped
