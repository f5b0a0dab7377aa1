"""Locks exclude, and never outlast a dead holder, with `flock` and without it."""

import errno
import fcntl
import multiprocessing
import os
import signal
import socket
import time
from contextlib import contextmanager, nullcontext

import pytest

from launcher import leases, locks
from launcher.errors import RunError

FORK = multiprocessing.get_context("fork")
REAL_FLOCK = fcntl.flock
WORKS, DVS = 0, 524
PAIRS = [(WORKS, WORKS), (DVS, DVS), (WORKS, DVS), (DVS, WORKS)]
"""What `flock` does for one process and for the other, as on a login node and a compute node."""


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr(leases, "RENEW_EVERY", 0.05)
    monkeypatch.setattr(leases, "EXPIRES_AFTER", 1.0)


def flock_with(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail if number else REAL_FLOCK


@contextmanager
def process(work, number, host=None):
    def main():
        fcntl.flock = flock_with(number)
        if host:
            socket.gethostname = lambda: host
        work()

    child = FORK.Process(target=main)
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


@contextmanager
def holder(path, number, host=None):
    holding = FORK.Event()

    def hold():
        with locks.held(path, warn=None):
            holding.set()
            time.sleep(60)

    with process(hold, number, host) as child:
        assert holding.wait(30)
        yield child


@pytest.mark.parametrize("number", [DVS, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_failing_flock_is_a_warning_and_leaves_only_the_lock_file(tmp_path, monkeypatch, number):
    said = []
    with locks.held(tmp_path / "lock", warn=said.append):
        assert not said and locks.why_no_flock(tmp_path) is None
    monkeypatch.setattr(fcntl, "flock", flock_with(number))
    with locks.held(tmp_path / "lock", warn=said.append):
        assert locks.is_held(tmp_path / "lock")
    assert not locks.is_held(tmp_path / "lock")
    assert len(said) == 1 and f"error {number}" in said[0]
    assert str(number) in locks.why_no_flock(tmp_path / "not yet made")
    assert [path.name for path in tmp_path.iterdir()] == ["lock"]


def test_the_warning_does_not_spoil_a_commands_json(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fcntl, "flock", flock_with(DVS))
    with locks.held(tmp_path / "lock"):
        said = capsys.readouterr()
    assert not said.out and said.err.startswith("warning: File locks do not work")


@pytest.mark.parametrize("option", ["localflock", "local_lock=all"])
def test_a_flock_that_other_nodes_do_not_see_is_not_relied_on(tmp_path, monkeypatch, option):
    device = tmp_path.stat().st_dev
    line = f"9 1 {os.major(device)}:{os.minor(device)} / /scratch rw - lustre a:/b rw,{option}"
    monkeypatch.setattr(locks, "_mounts", lambda: [line])
    said = []
    with locks.held(tmp_path / "lock", warn=said.append):
        assert (tmp_path / "lock.lease").is_dir()
    assert f"/scratch (it is mounted with {option})" in said[0]


@pytest.mark.parametrize("numbers", [(DVS,) * 4, (WORKS, WORKS, DVS, DVS)])
def test_processes_on_several_hosts_lose_no_update(tmp_path, monkeypatch, numbers):
    monkeypatch.setattr(leases, "EXPIRES_AFTER", 60.0)
    (count := tmp_path / "count").write_text("0")

    def add():
        for _ in range(20):
            with locks.held(tmp_path / "lock", warn=None):
                before = int(count.read_text())
                time.sleep(0.001)
                count.write_text(str(before + 1))

    a, b, c, d = (process(add, number, f"node{i}") for i, number in enumerate(numbers))
    with a as one, b as two, c as three, d as four:
        for child in (one, two, three, four):
            child.join(60)
    assert count.read_text() == "80"


@pytest.mark.parametrize(("theirs", "ours"), PAIRS)
def test_a_holder_on_another_host_counts_until_it_dies(tmp_path, monkeypatch, theirs, ours):
    path = tmp_path / "lock"
    monkeypatch.setattr(fcntl, "flock", flock_with(ours))
    with holder(path, theirs, "elsewhere"):
        time.sleep(1.2 * leases.EXPIRES_AFTER * bool(theirs or ours))
        assert locks.is_held(path)
        with pytest.raises(locks.Busy), locks.held(path, wait=False):
            pass
    with locks.held(path, wait=False, warn=None):
        pass
    assert not locks.is_held(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_holder_on_this_host_is_known_to_be_alive_or_dead_at_once(tmp_path, monkeypatch):
    path = tmp_path / "lock"
    monkeypatch.setattr(fcntl, "flock", flock_with(DVS))
    with holder(path, DVS) as child:
        os.kill(child.pid, signal.SIGSTOP)
        os.utime(next((tmp_path / "lock.lease").iterdir()), (0, 0))
        with pytest.raises(locks.Busy), locks.held(path, wait=False):
            pass
    os.utime(next((tmp_path / "lock.lease").iterdir()))
    assert not locks.is_held(path)


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_clocks_need_not_agree(tmp_path, monkeypatch, skew):
    path, now = tmp_path / "lock", time.time
    monkeypatch.setattr(fcntl, "flock", flock_with(DVS))
    monkeypatch.setattr(leases, "RENEW_EVERY", 0.2)
    monkeypatch.setattr(time, "time", lambda: now() + skew)
    with holder(path, DVS, "elsewhere"), pytest.raises(locks.Busy), locks.held(path, wait=False):
        pass
    with locks.held(path, wait=False, warn=None):
        assert locks.is_held(path)


def test_a_holder_that_stood_still_learns_that_it_lost_the_lock(tmp_path, monkeypatch):
    path = tmp_path / "lock"
    monkeypatch.setattr(fcntl, "flock", flock_with(DVS))
    monkeypatch.setattr(locks, "_renewing", nullcontext)
    with locks.held(path, warn=None):
        locks.confirm(path)
        with holder(path, DVS, "elsewhere"), pytest.raises(RunError, match="took over its lock"):
            locks.confirm(path)
    assert len(list((tmp_path / "lock.lease").iterdir())) == 1  # The other's is left alone.


def test_a_forked_child_does_not_keep_its_dead_parents_lock(tmp_path):
    path, forked, done = tmp_path / "lock", FORK.Event(), tmp_path / "done"

    def hold_and_fork():
        with locks.held(path):
            if not os.fork():
                forked.set()
                while not done.exists():
                    time.sleep(0.05)
                os._exit(0)
            time.sleep(60)

    try:
        with process(hold_and_fork, WORKS):
            assert forked.wait(30) and locks.is_held(path)
        assert not locks.is_held(path)
    finally:
        done.touch()
