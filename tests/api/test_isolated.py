import contextlib
import io
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from launcher import InputError, RunError
from launcher.api import isolated
from launcher.api.reporting import PlainReporter
from tests.api import work
from tests.driver import ROOT
from tests.testbed import wait_until


def call(function):
    return isolated.call(function, "working", PlainReporter())


def test_calls_from_threads_leave_no_file_or_process_open():
    me = psutil.Process()
    before = me.num_fds(), set(me.children())
    with contextlib.redirect_stderr(None), ThreadPoolExecutor(2) as threads:
        results = list(threads.map(call, [work.chatter] * 4))
    assert len({pid for pid, _ in results} - {os.getpid()}) == 4
    assert not any(has_torch for _, has_torch in results)
    assert me.num_fds() <= before[0]
    assert set(me.children()) <= before[1]


def test_output_goes_to_a_stderr_without_a_descriptor_and_none_to_stdout(capfd):
    with contextlib.redirect_stderr(io.StringIO()) as cell:
        call(work.chatter)
    assert cell.getvalue() == "é" * 100_000 + "\nfrom a library\n"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("function", "kind", "text"),
    [
        (work.refuse, InputError, "^one\ntwo$"),
        (work.fill_the_disk, RunError, "metrics.jsonl: No space left on device. Free some space"),
        (work.have_a_bug, RunError, "(?s)in have_a_bug.*ValueError"),
        (work.leave, RunError, "that was working exited with 0"),
        (work.die, RunError, "that was working was killed, perhaps for memory"),
    ],
)
def test_every_failure_is_one_of_the_two_errors(function, kind, text):
    with pytest.raises(kind, match=text):
        call(function)


_HOST = """
import functools, pathlib, signal, sys
from launcher.api import isolated, reporting
from tests.api import work

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
file = pathlib.Path(sys.argv[1])
try:
    waiting = functools.partial(work.save_when_interrupted, file, sys.argv[2] == "2")
    isolated.call(waiting, "", reporting.PlainReporter())
except KeyboardInterrupt:
    print(file.read_text())
"""


@pytest.mark.parametrize(
    ("number", "times", "host_saw", "left"),
    [
        (signal.SIGINT, 1, "saved\n", "saved"),
        (signal.SIGINT, 2, "saving\n", "saving"),
        (signal.SIGKILL, 1, "", "saved"),
    ],
)
def test_the_child_saves_and_ends_with_its_host(tmp_path, number, times, host_saw, left):
    command = [sys.executable, "-c", _HOST, file := tmp_path / "file", str(times)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, process_group=0, **pipes) as host:
        child = psutil.Process(int(host.stderr.readline()))
        for _ in range(times):
            os.killpg(host.pid, number)
            wait_until(file.exists, "the child to begin saving")
        assert host.communicate(timeout=60)[0] == host_saw
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_until(lambda: not child.is_running() or child.status() == "zombie", "the child's end")
    assert file.read_text() == left
