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


def test_a_killed_child_is_named():
    with pytest.raises(RunError, match="that was checking was killed"):
        forked.call(lambda: os.kill(os.getpid(), signal.SIGKILL), "checking")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_child_ends_with_its_parent(number):
    work = "lambda: print(os.getpid(), flush=True) or time.sleep(600)"
    code = (
        "import os, signal, time; from launcher import forked;"
        # A shell's background job inherits an ignored SIGINT.
        f"signal.signal(signal.SIGINT, signal.default_int_handler); forked.call({work}, '')"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.send_signal(number)
        parent.communicate(timeout=60)
    wait_until(lambda: not child.is_running() or child.status() == "zombie", "the child to end")
