"""Holds a side stage's process at a chosen moment, until the soak test has struck.

A tiny model's stage works for milliseconds, so a fault by the clock would meet only its imports.
Python imports this at its start, because its folder is on the jobs' PYTHONPATH.
"""

import os
import sys

STEP, SCORING = "launcher.stages.step", "launcher.evaluation.scoring"
CHANGES = ("os.rename", "os.mkdir", "os.remove", "os.rmdir")


def lie_in_wait(folder, stage, is_scoring):
    import atexit
    import json
    import time
    from pathlib import Path

    caught = Path(folder, f"caught-{stage}-{os.getpid()}.json")
    try:
        moment, left = json.loads(Path(folder, f"trap-{stage}").read_text())
    except FileNotFoundError:
        return
    scratch = ("tmp/launcher-evaluate",) if is_scoring else ()
    places = tuple(f"{folder}/{name}" for name in ("run/.", "run/state", "cache", *scratch))
    owner, sprung = os.getpid(), False

    def hold(where):
        nonlocal sprung
        if sprung or os.getpid() != owner:
            return
        sprung = True
        about = {"pid": os.getppid() if is_scoring else owner, "job": os.environ["SLURM_JOB_ID"]}
        caught.with_suffix(".new").write_text(json.dumps(about | {"where": where}))
        caught.with_suffix(".new").rename(caught)
        while caught.exists():
            time.sleep(0.1)

    def hear(event, arguments):
        nonlocal left
        if moment == "loading":
            where = event == "import" and f"importing {arguments[0]}"
        else:
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            changes = (writes or event in CHANGES) and str(arguments[0]).startswith(places)
            where = changes and f"at {event} of {os.path.relpath(arguments[0], folder)}"
        if where and (left := left - 1) == 0:
            hold(where)

    if is_scoring == (moment == "scoring"):
        sys.addaudithook(hear)
    atexit.register(lambda: is_scoring or hold("as it ends"))


if STEP in sys.orig_argv:
    lie_in_wait(os.environ["SOAK_FOLDER"], sys.orig_argv[-1], False)
elif SCORING in sys.orig_argv:
    lie_in_wait(os.environ["SOAK_FOLDER"], "evaluate", True)
