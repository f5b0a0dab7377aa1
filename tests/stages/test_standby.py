"""Local ranks import their libraries while the run is being checked."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from launcher.cluster.allocator import CPU_ALLOCATOR
from launcher.cluster.standby import Standby
from launcher.runs.plan import Topology
from tests.driver import ROOT, Run
from tests.testbed import wait_until

TWO = Topology(nodes=1, ranks_per_node=2, gpus=False)
TOY = """
import os, sys, time
from launcher.cluster import standby
if ahead := sys.argv[1] == standby.OPTION:
    os.write(2, b"imported;")
    if os.environ["RANK"] == os.environ.get("DIES"):
        sys.exit(1)
    if os.environ["RANK"] == os.environ.get("HANGS"):
        time.sleep(3600)
    sys.argv[1:] = standby.await_arguments()
print(ahead, os.environ["RANK"], os.environ["GLIBC_TUNABLES"], *sys.argv[1:], file=sys.stderr)
"""


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Runs the toy ranks to their end, and gives their logs."""
    (tmp_path / "toy_rank.py").write_text(TOY)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)

    def run(standby, name):
        def log(rank):
            return tmp_path / name / f"{rank}.log"

        ranks = standby.start(["-u", "-m", "toy_rank", "a run\n", name], TWO, log)
        wait_until(lambda: not ranks.running(), "the ranks' end")
        assert not ranks.first_death()
        return [log(rank).read_text() for rank in range(2)]

    return run


def logs(ahead, name):
    start, malloc = "imported;" * ahead + str(ahead), CPU_ALLOCATOR["GLIBC_TUNABLES"]
    return [f"{start} {rank} {malloc} a run\n {name}\n" for rank in range(2)]


def test_the_first_attempt_takes_the_waiting_ranks_with_all_that_they_said(attempt):
    with Standby("toy_rank", TWO) as standby:
        standby.await_imports(180)
        assert attempt(standby, "first") == logs(True, "first")
        assert attempt(standby, "second") == logs(False, "second")


@pytest.mark.parametrize(("fate", "seconds"), [("DIES", 180), ("HANGS", 1)])
def test_all_start_anew_if_one_fails_ahead(attempt, monkeypatch, fate, seconds):
    monkeypatch.setenv(fate, "1")
    with Standby("toy_rank", TWO) as standby:
        standby.await_imports(seconds)
        assert attempt(standby, "first") == logs(False, "first")


def test_ranks_that_are_not_needed_end(attempt):
    before = set(psutil.Process().children())
    with Standby("toy_rank", TWO):
        waiting = set(psutil.Process().children()) - before
    assert len(waiting) == 2 and not any(process.is_running() for process in waiting)


def _ranks_of(submit):
    with suppress(psutil.NoSuchProcess):  # It has short-lived children too.
        children = psutil.Process(submit.pid).children()
        return [child for child in children if "launcher.stages.rank" in child.cmdline()]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_a_submit_that_is_ended_in_its_checks(tmp_path, llama, number):
    run = Run(tmp_path, llama)
    with run.launch("submit", run.config) as submit:
        (rank,) = wait_until(lambda: _ranks_of(submit), "a rank")
        assert not run.path.exists()
        os.kill(submit.pid, number)
        assert "Traceback" not in submit.communicate()[1]
    wait_until(lambda: not rank.is_running() or rank.status() == "zombie", "the rank's end")


@pytest.mark.slow
def test_the_rank_that_started_before_the_run_existed_trains_it(tmp_path, llama):
    run = Run(tmp_path, llama, steps=2)
    submit = run.launch("submit", run.config)
    (rank,) = wait_until(lambda: _ranks_of(submit), "a rank")
    assert not run.path.exists()
    run.finish(submit)
    assert run.heartbeat(1, 0)["pid"] == rank.pid
