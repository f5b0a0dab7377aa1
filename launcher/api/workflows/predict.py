"""Predicting a file's rows, here or in a Slurm job."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from launcher import install, locks
from launcher.api.options import validated
from launcher.api.reporting import Activity, Reporter
from launcher.api.results import PredictionResult
from launcher.api.workflows import finished
from launcher.artifacts import quantization
from launcher.checks import disk
from launcher.cluster import admission, gpus, prefix, topology
from launcher.config.data import Source
from launcher.config.fields import format_size
from launcher.config.layers import Override
from launcher.config.schema import Config
from launcher.data import formats, sources
from launcher.errors import InputError, RunError
from launcher.evaluation import needs
from launcher.inference.predictor import Decoding
from launcher.inference.trained import Trained
from launcher.prediction import running
from launcher.prediction.folder import PredictionFolder, PredictionTask, Results
from launcher.prediction.preparing import PredictionRequest, prepare
from launcher.runs.plan import Topology
from launcher.sizing.memory import gpu_memory


def predict(
    path: Path,
    rows: str,
    output: Path,
    overrides: Sequence[Override],
    options: dict[str, Any],
    reporter: Reporter,
    *,
    column: str = "prediction",
    replace: bool = False,
    wait: bool = True,
) -> PredictionResult:
    """`options` are those of `Decoding`."""
    decoding, (run, step) = validated(Decoding, options), finished.in_use(path)
    config = finished.config_of(run, overrides)
    finished.require_trust(run, config)
    finished.require_prompts_as_trained(run, config)
    if not (queued := finished.needs_a_job(config)):
        install.require("Predicting on this machine")
        config = config.model_copy(update={"slurm": None})
    trained, output = Trained.of(run, config, step), output.expanduser().resolve()
    trained.plan.topology = ranks = _ranks(config)
    _require_fit(trained, ranks)
    files = sources.select(Source(path=_located(rows))).files
    if any(output == file.path.resolve() for file in files):
        raise InputError(f"--output: {output} holds the rows. Choose another file.")
    if formats.suffix(output) in (".csv", ".tsv", ".parquet", ".arrow") or output.suffix == ".gz":
        raise InputError(f"--output: is written as JSON Lines, so call it {output.stem}.jsonl.")
    request = PredictionRequest(trained, files, output, column, decoding, replace)
    folder = PredictionFolder.beside(output)
    disk.require_writable(output.parent, "--output")
    with _alone(folder):
        task, job = folder.task(), running.live_job(folder)
        is_the_same = bool(task and task.fingerprint == request.fingerprint)
        if task and is_the_same and task.is_written:
            folder.free()
            return _result(task, reporter, skipped=True)
        if job and not is_the_same:
            raise InputError(f"Job {job} is writing {output} with other settings. Cancel it first.")
        if not (task and job):
            if queued:
                assert config.slurm
                admission.check_resources(config.slurm)
            task = _prepared(request, folder, task if is_the_same else None, reporter)
            if not queued:
                with _progress(task, reporter) as show:
                    running.here(folder, task, show)
                return _result(task, reporter)
            memory = needs.memory(config, run.plan()) * ranks.ranks_per_node
            job = running.queue(folder, memory, reporter.warn)
    assert job
    if not wait:
        return PredictionResult("pending", output, task.rows, job=job)
    reporter.say(f"Waiting for job {job}, which goes on after Ctrl-C.")
    with _progress(task, reporter) as show:
        running.follow(folder, job, show)
    return _result(folder.task() or task, reporter)


def _located(rows: str) -> str:
    """A name that is no path is one of the hub."""
    path = Path(rows).expanduser()
    is_path = os.path.lexists(path) or path.suffix or len(path.parts) != 2 or "*" in rows
    return str(path.absolute()) if is_path else rows


def _ranks(config: Config) -> Topology:
    """A run may have been trained with more ranks to a node than this machine has GPUs."""
    if config.slurm or not gpus.usable():
        return topology.planned(config)
    most = gpus.usable()
    return Topology(
        nodes=1, ranks_per_node=min(config.engine.ranks_per_node or most, most), gpus=True
    )


def _require_fit(trained: Trained, ranks: Topology) -> None:
    config, size = trained.config, trained.plan.size.parameters
    size *= 4 if config.model.dtype == "float32" else 2
    room = gpu_memory(config) if ranks.gpus else None
    if room and size > room and not quantization.held(config, trained.plan.model):
        raise InputError(
            f"Each GPU holds the whole model, which takes {format_size(size)} of its "
            f"{format_size(room)}. Add model.quantize=nf4, or serve the merged model with vLLM."
        )


@contextmanager
def _alone(folder: PredictionFolder) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(locks.held(folder.lock, wait=False, warn=None))
        except locks.Busy:
            raise RunError("Another `predict` is writing this output. Wait for it.") from None
        yield


def _prepared(
    request: PredictionRequest,
    folder: PredictionFolder,
    begun: PredictionTask | None,
    reporter: Reporter,
) -> PredictionTask:
    output, config, plan = request.output, request.trained.config, request.trained.plan
    if output.is_dir():
        raise InputError(f"--output: {output} is a folder. Name a file.")
    if output.exists() and not request.replace:
        raise InputError(f"{output} exists. Choose another --output, or add --replace.")
    done = len(Results(folder).refreshed().places) if folder.rows.exists() else 0
    if begun and done:
        task = begun.model_copy(update={"decoding": request.decoding, "replace": request.replace})
        reporter.say(f"Resuming: {done:,} of {task.sequences:,} are done.")
    elif done and not request.replace:
        raise InputError(
            f"A prediction of {output} with another model, other rows or other options is half "
            "done. Give its command again to resume it, or add --replace to drop it."
        )
    else:
        folder.remove()
        paths = {plan.model.path: "the model", output.parent: "--output"}
        paths |= {file.path: "the rows" for file in request.files}
        paths |= {plan.init_from.path: "the adapter"} if plan.init_from else {}
        work = partial(prepare, request)
        task = prefix.call(config.slurm, work, "reading the rows", paths, reporter.warn)
        if task.columns:
            reporter.say(f"{task.rows:,} rows, of which the model sees: {', '.join(task.columns)}.")
    folder.records.store(config, plan)
    folder.store(task)
    return task


@contextmanager
def _progress(task: PredictionTask, reporter: Reporter) -> Iterator[running.OnProgress]:
    total = task.sequences
    with reporter.progress() as show:
        yield lambda done: show(Activity("predicting", done, total, f"{done:,} of {total:,}"))


def _result(task: PredictionTask, reporter: Reporter, skipped: bool = False) -> PredictionResult:
    if task.cut_off:
        reporter.warn(
            f"{task.cut_off:,} of the {task.rows:,} answers were cut off before their end. "
            f"--max-new-tokens is {task.decoding.max_new_tokens:,}."
        )
    return PredictionResult("completed", task.output, task.rows, task.cut_off, skipped=skipped)
