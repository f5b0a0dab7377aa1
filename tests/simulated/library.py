"""Builds the C++ half of the device, once for each source and torch, and loads it."""

import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
from pathlib import Path

SOURCES = [Path(__file__).with_name(name) for name in ("device.cpp", "runtime.h")]
_FLAGS = ["-std=c++20", "-O0", "-shared", "-fPIC", "-DUSE_DISTRIBUTED"]


class State(ctypes.Structure):
    """`State` of runtime.h."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("devices", "allocated", "peak", "limit", "sync_debug_mode", "waits")
    ]


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def _torch_build():
    """`torch.version`, read without importing torch."""
    return runpy.run_path(str(_torch_folder() / "version.py"))


def what_is_missing():
    """Why the device cannot be simulated here, or None."""
    build = _torch_build()
    if build.get("cuda") or build.get("hip"):
        return (
            f"torch {build['__version__']} is a build for GPUs, whose own kernels hold the place "
            "of the simulated ones; install a CPU build of torch"
        )
    if not _path().exists() and not shutil.which("g++"):
        return "the simulated GPU is built with g++, which is not installed"
    return None


def _path():
    build = _torch_build()
    inputs = [build["__version__"], build["git_version"], str(_torch_folder()), *_FLAGS]
    inputs += [source.read_text() for source in SOURCES]
    key = hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "launcher-simulated-gpu" / f"{key}.so"


def built():
    """The library's path. Of several processes that ask at once, one compiles it."""
    if missing := what_is_missing():
        raise RuntimeError(f"No GPU can be simulated: {missing}.")
    path, torch = _path(), _torch_folder()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = path.with_suffix(".partial")
            linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            compiling = ["g++", *_FLAGS, "-isystem", torch / "include", SOURCES[0], "-o", partial]
            subprocess.run([*compiling, *linking], check=True)
            partial.rename(path)
    return path


@functools.cache
def loaded():
    return ctypes.CDLL(str(built()))


def state():
    return State.in_dll(loaded(), "simulated_state")
