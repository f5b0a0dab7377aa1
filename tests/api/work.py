"""What test_isolated.py has a child process do. It imports nothing that takes time."""

import os
import signal
import sys
import time

from launcher.errors import InputError


def chatter():
    print("é" * 100_000)
    os.write(2, b"from a library\n")
    return os.getpid(), "torch" in sys.modules


def refuse():
    raise InputError("one", "two")


def fill_the_disk():
    raise OSError(28, os.strerror(28), "run/metrics.jsonl")


def have_a_bug():
    raise ValueError(lambda: "This cannot be pickled.")


def die():
    signal.raise_signal(signal.SIGKILL)


def leave():
    os._exit(0)


def save_when_interrupted(file, stubborn=False):
    try:
        print(os.getpid(), flush=True)
        time.sleep(600)
    finally:
        file.write_text("saving")
        time.sleep(600 if stubborn else 0.2)
        file.write_text("saved")
