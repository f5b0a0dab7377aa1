"""A stage without ranks as one srun step, in the interpreter or container that the config names.

The job's batch script watches it from outside, where Slurm's commands are. The step writes to the
stage's log, but tells how it ended on srun's output, since a shared disk may show a file late.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

from launcher import events
from launcher.cluster import environment, prefix, ranks
from launcher.cluster.scripts import srun_options
from launcher.cluster.topology import allocated_cpus
from launcher.config.side_jobs import SideJob
from launcher.config.slurm import SlurmConfig
from launcher.errors import InputError, RunError
from launcher.runs import faults, warnings
from launcher.runs.folder import RunFolder
from launcher.runs.records import Fault, Stage
from launcher.stages import own_job, table
from launcher.stages.signals import Received, noting_stop_signals
from launcher.stages.train import RESUME, StageOutcome

_MARK = "launcher-fault: "
_DONE = "launcher-step: done\n"
"""An exit code proves nothing: a wrapper may end well though Python has died or never ran."""
_REDIRECTS = re.compile(r"--(output|error)=|-[oe]")


def carry_out(run: RunFolder, stage: Stage, job: str, resources: SideJob) -> StageOutcome:
    """The outcome is `running` if Slurm has the job back, or has ended it and knows why."""
    with noting_stop_signals() as received:
        for _ in range(run.config().train.retries + 1):
            if not (fault := _attempt(run, stage, resources, received)):
                return StageOutcome("completed")
            if received.by_user or not run.exists() or run.is_cancelled():
                message = "received SIGINT" if received.by_user else "cancelled"
                return StageOutcome("stopped", Fault(kind="stop", message=message, advice=RESUME))
            if fault.kind == "input":
                break
            now = own_job.ask(job)
            if now and own_job.is_preempted(now):
                if (refusal := own_job.requeue(job)) and now.state == "RUNNING":
                    message = f"preempted, and Slurm would not requeue the job ({refusal})"
                    return StageOutcome(
                        "stopped", Fault(kind="stop", message=message, advice=RESUME)
                    )
                return StageOutcome("running")
            if not now or now.state != "RUNNING":
                return StageOutcome("running")
            if fault.kind not in ("killed", "stop"):
                break
            print(f"{stage} was interrupted: {fault}", flush=True)
            received.signals.clear()
    assert fault
    return StageOutcome("failed", fault)


def _attempt(run: RunFolder, stage: Stage, resources: SideJob, received: Received) -> Fault | None:
    command = [
        *("srun", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--export=ALL"),
        f"--cpus-per-task={allocated_cpus()}",
        # An interactive shell is itself a step, which holds the job's CPUs.
        *(["--overlap"] if "SLURM_STEP_ID" in os.environ else []),
        *(option for option in srun_options(resources) if not _REDIRECTS.match(option)),
        *prefix.python(resources),
        *("-u", "-m", "launcher.stages.step", str(run.path), stage),
    ]
    with tempfile.NamedTemporaryFile(prefix="launcher-step-") as output:
        srun = ranks.start(command, Path(output.name), environment.for_ranks(), signal.SIGTERM)
        looked = time.monotonic()
        while srun.poll() is None and not (received.by_user or signal.SIGTERM in received.signals):
            if time.monotonic() - looked > 2:
                looked = time.monotonic()
                if not run.exists() or run.is_cancelled():
                    break
            time.sleep(0.1)
        if interrupted := srun.poll() is None:
            _end(srun)
        said, _, account = output.read().decode(errors="replace").partition(_MARK)
    if account:
        with suppress(ValueError):  # It was killed as it wrote.
            return Fault.model_validate_json(account.splitlines()[0])
    with suppress(OSError):
        print(said.replace(_DONE, ""), end="", flush=True)
    if srun.returncode == 0 and _DONE in said and not interrupted:
        return None
    if interrupted:
        return Fault(kind="stop", message="the job was told to stop")
    return _silent_end(stage, resources.key, said, srun.returncode)


def _end(srun: subprocess.Popen[bytes]) -> None:
    srun.terminate()  # srun then sends SIGKILL to its task
    try:
        srun.wait(5)
    except subprocess.TimeoutExpired:
        srun.kill()
        srun.wait()


def _silent_end(stage: Stage, key: str, said: str, code: int) -> Fault:
    if re.search("(?i)out of memory|oom[-_]kill", said):
        return faults.of_silent_job(stage, key, "OUT_OF_MEMORY", [])
    if code > 128 or code < 0:
        how = signal.strsignal(code - 128 if 128 < code < 160 else signal.SIGKILL)
        advice = f"If the node ran out of memory, raise memory under {key}. Then submit again."
        return Fault(kind="killed", message=f"the {stage} process died: {how}", advice=advice)
    how = f"with code {code}" if code else "with code 0 before its work was done"
    return Fault(
        kind="error",
        message=": ".join(
            filter(None, [f"the {stage} step ended {how}", " ".join(said.splitlines()[-3:])])
        ),
        advice=f"Check srun and python under {key}, and that the nodes see this Python.",
    )


def _take_signals(requeue: bool) -> None:
    """A grace time begins with a signal to the steps alone, so the step's end is the warning."""
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        # Without a requeue, its only chance is to finish in that time.
        signal.signal(number, signal.SIG_DFL if requeue else lambda *_: None)


def main(folder: str, stage: Stage) -> None:
    run, account = RunFolder(Path(folder)), os.fdopen(os.dup(2), "w")
    with run.stage_log(stage).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        if not (fault := faults.of_another_version(run.plan().launcher_version)):
            _take_signals(requeue=(run.config().slurm or SlurmConfig()).requeue)
            environment.settle_in(1)
            with events.listening(warnings.recorder(run)):
                table.spec(stage).work(run)
            print(_DONE, end="", file=account, flush=True)
            return
    except Exception as error:
        if not isinstance(error, InputError | RunError):
            with suppress(OSError):  # The disk may be full.
                traceback.print_exc()
        fault = faults.from_exception(error)
    print(_MARK + fault.model_dump_json(), file=account, flush=True)
    sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
