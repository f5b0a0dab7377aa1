"""The command line, forked with its libraries imported, for tests that give many commands."""

import contextlib
import io
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from itertools import dropwhile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import psutil

from tests import ranks


class Done(NamedTuple):
    command: str
    code: int
    out: str
    err: str

    def __str__(self):
        return f"`{self.command}` exited with {self.code}:\n{self.out[-1500:]}\n{self.err[-1500:]}"


def launch(folder, command, kill_when=None, stop_when=None, env=None, cluster=None, source=None):
    """Give a command, as text or as a list of words, in that folder.

    All its processes are killed as soon as `kill_when()` holds, and it gets Ctrl-C as soon as
    `stop_when()` does. `env` is its whole environment, which the libraries were imported without.
    With a `cluster` it runs on the login node. `source` holds another version of the package.
    """
    words = command.split() if isinstance(command, str) else list(map(str, command))
    with tempfile.TemporaryDirectory() as streams:
        arguments = (folder, words, Path(streams), env, cluster, source)
        process = ranks.context().Process(target=_main, args=arguments)
        process.start()
        while (kill_when or stop_when) and process.is_alive():
            if kill_when and kill_when():
                _kill(process.pid)
                break
            if stop_when and stop_when():
                os.kill(process.pid, signal.SIGINT)
                break
            process.join(0.005)
        process.join(600)
        process.kill()
        process.join()
        out, err = (Path(streams, name).read_text(errors="replace") for name in "12")
    return Done(" ".join(words), process.exitcode, out, err)


def _kill(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        (process := psutil.Process(pid)).suspend()
        for child in process.children():
            _kill(child.pid)
        process.kill()


def _main(folder, words, streams, env, cluster, source):
    if source:
        sys.path.insert(0, str(source))
        for name in [name for name in sys.modules if name.partition(".")[0] == "launcher"]:
            del sys.modules[name]
    from launcher.cluster import ranks
    from launcher.evaluation import stage

    for number in (1, 2):
        os.dup2(os.open(streams / str(number), os.O_WRONLY | os.O_CREAT), number)
    os.chdir(folder)
    if env:
        os.environ.clear()
    os.environ.update({"XDG_STATE_HOME": str(folder / "xdg")} | (env or {}))
    if cluster:
        cluster.enter("login")
    multiprocessing.set_start_method("fork", force=True)
    ranks.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _popen})
    stage.subprocess = SimpleNamespace(**vars(subprocess) | {"run": _run})
    _run_module("launcher", words)


def _run_module(name, arguments):
    sys.argv = [name, *arguments]
    runpy.run_module(name, run_name="__main__")


def _popen(command, **options):
    return (_Forked if "-m" in command else subprocess.Popen)(command, **options)


def _run(command, **options):
    (process := _Forked(command, **options)).wait()
    return process


def _pipe():
    return tuple(map(os.fdopen, os.pipe(), ("rb", "wb")))


class _Forked:
    """A process as `subprocess.Popen` would have started it, but for the imports."""

    def __init__(self, command, stdout, env, stdin=None, **_):
        self.returncode = None
        if piped := stdout == subprocess.PIPE:
            (stdin, self.stdin), (self.stdout, stdout) = _pipe(), _pipe()
        self.pid = os.fork()
        for end in ([stdin, stdout] if self.pid else [self.stdin, self.stdout]) if piped else []:
            end.close()
        if self.pid:
            return
        try:
            if piped:
                sys.stdin = io.TextIOWrapper(stdin)
            for number in (1, 2):
                os.dup2(stdout.fileno(), number)
            sys.stdout = sys.__stdout__
            os.environ.update(env)
            name, *arguments = dropwhile(lambda word: word[0] == "-", map(str, command[1:]))
            _run_module(name, arguments)
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdin.close()
        self.stdout.close()
        self.wait()

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def poll(self, flags=os.WNOHANG):
        if self.returncode is None and (ended := os.waitpid(self.pid, flags))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self):
        return self.poll(0)

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
