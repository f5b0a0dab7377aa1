"""A run's state: what its stages recorded, corrected by whether anything still works on them."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from pydantic import BaseModel, Field, computed_field

from launcher.cluster import slurm
from launcher.exporting import report as export_report
from launcher.exporting.report import ExportReport
from launcher.runs import delivery, faults, locks, logs, metrics, pausing, stored, warnings
from launcher.runs.attempts import Mailbox
from launcher.runs.folder import RunFolder, Setup
from launcher.runs.records import Attempt, Fault, Stage, StageRecord, State
from launcher.runs.rounds import Figures
from launcher.series import usage
from launcher.stages import endings, table
from launcher.stages.stored_jobs import CannotTell, JobSurvey, StoredJobs


class StageStatus(BaseModel):
    name: Stage
    state: State
    job: str | None = None
    reason: str | None = None
    """Why it waits, or why it ended early."""
    fault: Fault | None = None


class RoundStatus(BaseModel):
    round: int
    eval_loss: float | None
    aggregation_error: float | None
    clients: list[str]
    left_out: list[str]
    eval_metrics: Figures = {}
    bytes_sent: int | None = None

    @property
    def figures(self) -> Figures:
        more = self.model_dump(include={"aggregation_error", "bytes_sent"}, exclude_none=True)
        return self.eval_metrics | more


class ExportStatus(ExportReport):
    path: str


class Status(BaseModel):
    """What `status --json` prints."""

    run: str
    state: State
    stage: Stage
    reason: str | None
    step: int
    steps: int | None
    loss: float | None
    eval_loss: float | None
    """The result's once training has completed, and until then the newest."""
    eval_step: int | None = None
    """The step at which that was measured."""
    eval_metrics: dict[str, float] = {}
    """All figures of that evaluation."""
    result_step: int | None = None
    """Whose weights the result holds. With `keep_best`, that need not be the last step."""
    gpu_hours: float = 0
    round: int | None = None
    """Of a federated run, the last that is finished."""
    planned_rounds: int | None = None
    rounds: list[RoundStatus] = []
    clients: dict[str, Figures] = {}
    """The newest figures on each client's own held-out rows."""
    tokens_per_second: float | None
    mfu: float | None
    """The share of the GPUs' peak FLOPs that the last steps used, where that peak is known."""
    seconds_left: float | None
    peak_memory: int | None
    """Bytes on the fullest rank, in the attempt that took the last step."""
    estimated_memory: int | None
    kernels: list[str] | None
    """Those that the last attempt admitted."""
    compiled: bool
    error: str | None
    advice: str | None
    log: str | None
    stages: list[StageStatus]
    attempts: list[Attempt]
    adapter: str | None
    model: str | None
    merged: str | None
    exports: list[ExportStatus] = []
    state_warnings: list[str] = Field(exclude=True)
    """Why the state may be out of date, and what it leaves unsaid."""

    @computed_field  # type: ignore[prop-decorator]
    @cached_property
    def warnings(self) -> list[str]:
        """Read only when they are shown: waiting for a run asks for its status again and again."""
        run = RunFolder(Path(self.run))
        return [*warnings.read(run), *_damage(run), *self.state_warnings]

    @computed_field  # type: ignore[prop-decorator]
    @cached_property
    def worse_than_start(self) -> str | None:
        """If the result's held-out loss is above that before training, a sentence that says so."""
        if self.result_step is None or self.eval_loss is None:
            return None
        if self.rounds:
            start = self.rounds[0].eval_loss
        else:
            before = metrics.evaluation_at(RunFolder(Path(self.run)).metrics, 0)
            start = before["eval_loss"] if before else None
        if start is not None and self.eval_loss > start:
            return f"the held-out loss rose from {start:.4f} at the start to {self.eval_loss:.4f}"
        return None

    @property
    def memory(self) -> str | None:
        peak = self.peak_memory
        return metrics.beside_estimate(peak, self.estimated_memory) if peak else None

    @property
    def kernels_in_words(self) -> str | None:
        if self.kernels is None:
            return None
        return (", ".join(self.kernels) or "none") + " (compiled)" * self.compiled

    @property
    def active(self) -> bool:
        return self.state in ("pending", "running")


def status(run: RunFolder, strict: bool = False, survey: JobSurvey | None = None) -> Status:
    """With `strict`, it raises where it cannot tell whether a job is alive.

    Runs that share a survey share one question to Slurm.
    """
    jobs, state_warnings = StoredJobs.of(RunFolder.open(run.path), survey), []
    submission = jobs.submission
    stages: list[StageStatus] = []
    for name in submission.stages:
        stage = StageStatus(name=name, state=run.record(name).state, job=submission.jobs.get(name))
        if stage.state == "completed" or not (before := _current(stages)):
            try:
                stage = _looked_into(run, jobs, stage)
            except CannotTell as unknown:
                if strict:
                    raise
                stage.reason = "last known state: cannot tell whether its job is alive"
                state_warnings.append(str(unknown))
        elif before.state in ("failed", "stopped"):
            stage.state, stage.reason = "stopped", f"{before.name} did not finish"
        else:
            stage.state, stage.reason = "pending", f"waits for {before.name}"
        stages.append(stage)

    current = _current(stages) or stages[-1]
    progress = metrics.progress(run.metrics)
    setup = run.read("setup", Setup)
    finished, result_step = run.rounds.finished(), None
    for stage in stages:
        if (stage.name, stage.state) == ("train", "completed"):
            made = None if finished else delivery.read(run)
            stage.reason = made.early_end if made else None
            result_step = made.step if made else finished[-1].step if finished else progress.step
    if finished:
        evaluation: metrics.Line | None = {"step": finished[-1].step, **finished[-1].evaluation}
    else:
        evaluation = _evaluation(run, result_step)
    figures = metrics.held_out(evaluation or {})
    rounds = [
        RoundStatus(
            round=record.round,
            eval_loss=record.evaluation.get("eval_loss"),
            aggregation_error=record.aggregation_error,
            clients=list(record.weights),
            left_out=list(record.left_out),
            eval_metrics=record.evaluation,
            bytes_sent=record.bytes_sent,
        )
        for record in finished
    ]
    training = (current.name, current.state) == ("train", "running")
    if current.state == "completed":
        outputs = (path for name in submission.stages for path in table.spec(name).outputs(run))
        state_warnings += [f"{path} was deleted." for path in outputs if not path.exists()]
    written = ((path, export_report.read(path)) for path in export_report.folders(run))
    exports = [ExportStatus(path=str(path), **dict(one)) for path, one in written if one]
    state_warnings += [
        f"Not checked in {e.name}: {text}" for e in exports for text in e.not_checked
    ]
    return Status(
        run=str(run.path),
        state=current.state,
        stage=current.name,
        reason=current.reason,
        steps=setup.steps if setup else None,
        round=rounds[-1].round if rounds else None,
        planned_rounds=setup.rounds if setup else None,
        rounds=rounds,
        clients=next((one.by_client for one in reversed(finished) if one.by_client), {}),
        eval_loss=figures.get("eval_loss"),
        eval_step=evaluation["step"] if evaluation and figures else None,
        eval_metrics=figures,
        result_step=result_step,
        gpu_hours=usage.gpu_hours(run),
        seconds_left=progress.seconds_left(setup) if setup and training else None,
        estimated_memory=setup.estimated_memory if setup else None,
        kernels=setup.kernels if setup else None,
        compiled=bool(setup and setup.compiled),
        error=str(current.fault) if current.fault and current.state == "failed" else None,
        advice=current.fault.advice if current.fault else None,
        log=current.fault.log if current.fault else None,
        stages=stages,
        attempts=run.record("train").attempts,
        adapter=str(run.adapter) if run.holds(run.adapter) else None,
        model=str(run.model) if run.result == run.model and run.holds(run.model) else None,
        merged=str(run.merged) if run.holds(run.merged) else None,
        exports=exports,
        state_warnings=state_warnings,
        **progress.model_dump(exclude={"seconds_per_step"}),
    )


def _evaluation(run: RunFolder, result_step: int | None) -> metrics.Line | None:
    """The result's, and without one the newest, which may be that at a sweep's rung."""
    if result_step is not None:
        return metrics.evaluation_at(run.metrics, result_step)
    lines = [{"step": step, **figures} for step, figures in pausing.evaluations(run).items()]
    lines += islice(metrics.evaluations(run.metrics), 1)
    return max(lines, key=lambda line: line["step"], default=None)


def _damage(run: RunFolder) -> Iterator[str]:
    for path in stored.damaged(run.state):
        spare = ", so its spare copy is used" if stored.intact_copy(path) else ""
        yield f"{path} is missing or damaged{spare}."
    if run.config_is_edited():
        yield f"{run.config_file} was edited or damaged. The run keeps the submitted settings."


def _current(stages: list[StageStatus]) -> StageStatus | None:
    return next((stage for stage in stages if stage.state != "completed"), None)


def _looked_into(run: RunFolder, jobs: StoredJobs, stage: StageStatus) -> StageStatus:
    job = None
    if stage.state in ("pending", "running"):
        # A job that asks about itself is alive, which says nothing of the run.
        if not stage.job or (stage.job == jobs.submission.borrowed and jobs.is_this_job(stage.job)):
            alive = locks.is_worked_on(run)
        elif jobs.origin.cluster and endings.remembered(jobs, stage.job):
            alive = False
        else:
            job = jobs.find(stage.job)
            alive = job is not None and job.alive
        if alive:
            if job and job.state != "RUNNING" and job.state != "COMPLETING":
                stage.state = "pending"
                stage.reason = job.state.lower() if job.reason == "None" else job.reason
            return stage
    # Read again: the stage may have ended while Slurm was being asked.
    record = run.record(stage.name)
    stage.state, stage.fault = record.state, record.fault
    if record.state in ("pending", "running"):
        stage.state, stage.fault = _ended_without_a_word(jobs, stage.name, record, job)
    if stage.state == "completed" and (problem := _broken_output(run, stage.name)):
        advice = "Submit the run again, to have that written anew."
        stage.state, stage.fault = "failed", Fault(kind="error", message=problem, advice=advice)
    if stage.state == "stopped" and stage.fault:
        stage.reason = str(stage.fault)
    return stage


def _broken_output(run: RunFolder, stage: Stage) -> str | None:
    with suppress(PermissionError):  # Someone else's files may be private.
        return table.spec(stage).damage(run)
    return None


def _ended_without_a_word(
    jobs: StoredJobs, stage: Stage, record: StageRecord, job: slurm.ListedJob | None
) -> tuple[State, Fault]:
    run, job_id = jobs.run, jobs.submission.jobs.get(stage)
    if job_id and (original := jobs.original):
        message = f"this is a copy of {original}, and job {job_id} is that run's"
        advice = f"To go on apart from it: launcher submit {shlex.quote(str(run.config_file))}"
        return "stopped", Fault(kind="stop", message=message, advice=advice)
    if run.is_cancelled():
        return "stopped", endings.cancellation(None)
    ending = endings.of(jobs, job_id, job) if job_id and not jobs.is_this_job(job_id) else None
    if (state := ending.state if ending else None) == "CANCELLED":
        return "stopped", endings.cancellation(ending)
    if record.state == "pending" and record.fault:
        return "stopped", record.fault.model_copy(update={"advice": faults.AGAIN})
    if not run.read(stage, StageRecord):
        message = f"{run.record_file(stage)} is missing or damaged"
        return "failed", Fault(kind="lost", message=message, advice=faults.AGAIN)
    log = run.stage_log(stage)
    said = logs.last_lines(log, record.log_offset)
    if not said and job_id and (shared := jobs.sweep_log(job_id)) and shared.is_file():
        log, said = shared, logs.last_lines(shared)
    if record.state == "pending" and not said and not state:
        return "stopped", Fault(kind="stop", message="it never started", advice=faults.AGAIN)
    if len(record.attempts) > record.earlier_attempts and not record.attempts[-1].ended:
        accounts = Mailbox.of(run, record.attempts[-1].number).faults()
        if accounts and accounts[0].kind != "communication":
            return "stopped" if accounts[0].kind == "stop" else "failed", accounts[0]
    said *= record.state == "pending"
    fault = endings.fault(stage, state, said)
    # What another version queued may call code that is no longer there.
    plan = run.stored_plan()
    if said and plan and (outdated := faults.of_another_version(plan.launcher_version)):
        fault = outdated
    return "failed", fault.model_copy(update={"log": str(log)})
