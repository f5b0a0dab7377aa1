import os
import signal
import subprocess
import sys

import psutil
import pytest

from launcher import forked
from launcher.errors import InputError, RunError
from tests.testbed import wait_until


def raising(error):
    def work():
        raise error

    return work


def test_result_and_problems_come_back_from_another_process():
    assert forked.call(os.getppid, "asking") == os.getpid()
    with pytest.raises(InputError) as raised:
        forked.call(raising(InputError("one", "two")), "checking")
    assert raised.value.problems == ("one", "two")


def test_an_exception_that_cannot_be_pickled_keeps_its_traceback():
    with pytest.raises(RuntimeError, match=r"(?s)in work.*ValueError"):
        forked.call(raising(ValueError(lambda: None)), "checking")


def test_a_librarys_own_kind_of_os_error_stays_one():
    class Refused(OSError):
        pass

    with pytest.raises(OSError, match="no answer"):
        forked.call(raising(Refused("no answer")), "checking")


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (lambda: signal.raise_signal(signal.SIGKILL), "was killed, perhaps for memory"),
        (lambda: signal.raise_signal(signal.SIGALRM), "was killed: Alarm clock"),
        (lambda: os._exit(3), "exited with 3"),
    ],
)
def test_a_child_that_ends_without_a_word_is_named_with_the_cause(end, cause):
    with pytest.raises(RunError, match=f"that was checking {cause}"):
        forked.call(end, "checking")


_WAITING = """
import os, signal, time
from launcher import forked

def work():
    try:
        print(os.getpid(), flush=True)
        while True:  # A signal that comes just before a sleep does not end it.
            time.sleep(0.05)
    finally:
        time.sleep(0.2)
        print("cleared away", flush=True)

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
forked.call(work, "")
"""


@pytest.mark.parametrize(
    ("send", "number", "last_words"),
    [
        (os.kill, signal.SIGKILL, ""),
        (os.kill, signal.SIGINT, "cleared away\n"),
        (os.killpg, signal.SIGINT, "cleared away\n"),
    ],
)
def test_the_child_ends_with_its_parent(send, number, last_words):
    command = [sys.executable, "-c", _WAITING]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        send(parent.pid, number)
        assert parent.communicate(timeout=60)[0] == last_words
    wait_until(lambda: not child.is_running() or child.status() == "zombie", "the child to end")
