"""The functions of `import launcher`. Each runs its command's workflow in a child process."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.api import isolated
from launcher.api.arguments import ConfigLike, PathLike, converted
from launcher.api.reporting import PlainReporter
from launcher.api.results import MergeResult, PlanSummary
from launcher.api.run import Run, require_no_failure
from launcher.api.sweep import Sweep
from launcher.api.sweep import require_no_failure as require_no_sweep_failure
from launcher.config.layers import ConfigSource, Override
from launcher.errors import InputError, as_run_errors
from launcher.runs.folder import RunFolder
from launcher.series.folder import run_at
from launcher.stages.status import Status
from launcher.sweeps.status import SweepStatus

if TYPE_CHECKING:
    from launcher.evaluation.results import Evaluation


@as_run_errors()
def check(
    config: ConfigLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    restart: bool = False,
    quiet: bool = False,
) -> PlanSummary:
    """Check a run without starting it, and return its plan. Raises InputError for any mistake.

    `config` is a YAML file, or a dict shaped like one. `overrides` maps dotted keys to values, as
    in `{"train.steps": 20}`. In both, `data.train` and `data.eval` may be a `datasets.Dataset`.
    """
    with converted(config, overrides) as layers:
        work = partial(_check, *layers, restart)
        return isolated.call(work, "checking the run", PlainReporter(quiet))


@as_run_errors()
def submit(
    config: ConfigLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    wait: bool = False,
    restart: bool = False,
    extend: bool = False,
    quiet: bool = False,
) -> Run | Sweep:
    """Check a run as `check` does, and start or resume it.

    With a `slurm` section it returns once the jobs are queued, or with `wait` once they have
    ended. Without one it trains on this machine, and always returns at the end. Raises RunError
    if the run has failed or was stopped by then. `restart` sets the folder's earlier run aside.
    `extend` lets its length change, and trains it further. For a config with a `sweep` section it
    returns a Sweep.
    """
    with converted(config, overrides) as layers:
        work = partial(_submit, *layers, restart, extend)
        now, on_slurm = isolated.call(work, "submitting the run", PlainReporter(quiet))
    run: Run | Sweep
    if isinstance(now, Status):
        require_no_failure(now)
        run = Run(now.run)
    else:
        require_no_sweep_failure(now)
        run = Sweep(now.run)
    if wait or not on_slurm:
        run.wait(quiet=quiet)
    return run


@as_run_errors()
def evaluate(
    run: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    against: PathLike | None = None,
    quiet: bool = False,
) -> "Evaluation":
    """Score a run's model beside its base, and beside the run `against`, on the held-out rows.

    The result has the keys of `evaluate --json` as attributes, as in
    `.metrics["candidate"]["loss"]`. If the run has a `slurm` section, this waits for a job.
    """
    path, other = Path(run).expanduser(), Path(against).expanduser() if against else None
    around = (RunFolder(one) for one in path.resolve().parents[:4])  # of a checkpoint or a round
    own = next((one for one in around if one.exists() and not RunFolder(path).exists()), None)
    with converted((own or run_at(path)).submitted_file, overrides) as (_, layers):
        work = partial(_evaluate, path, layers, other)
        return isolated.call(work, "evaluating the run", PlainReporter(quiet))


@as_run_errors()
def merge(
    adapters: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    *,
    base: PathLike | None = None,
    revision: str | None = None,
    weights: float | Sequence[float] | None = None,
    dtype: str | None = None,
    format: str | None = None,
    max_shard_size: str | None = None,
    device: str | None = None,
    compare: bool = False,
    replace: bool = False,
    trust_remote_code: bool = False,
    imports: Sequence[str] = (),
    config: ConfigLike | None = None,
    wait: bool = False,
    quiet: bool = False,
) -> MergeResult:
    """Merge one adapter or several into their base model, and check the result.

    An adapter is a Run, a run folder, a checkpoint, a PEFT folder or a hub name. The keywords are
    the options of the `merge` command. With `config` the merge is queued with that config's Slurm
    resources, and the result is pending unless `wait` is true.
    """
    listed = [adapters] if isinstance(adapters, str | os.PathLike) else list(adapters)
    if not listed:
        raise InputError("adapters: is empty. Give a run, a PEFT folder or a hub name.")
    weights = [weights] if isinstance(weights, int | float) else weights
    options = {"dtype": dtype, "format": format, "max_shard_size": max_shard_size, "device": device}
    job = {
        "adapters": [os.fspath(adapter) for adapter in listed],
        "weights": None if weights is None else [float(weight) for weight in weights],
        "base": os.fspath(base) if base else None,
        "revision": revision,
        "output": Path(output) if output else None,
        "options": options | {"compare": compare},
        "replace": replace,
        "trust_remote_code": trust_remote_code,
        "imports": [imports] if isinstance(imports, str) else list(imports),
    }
    with converted({} if config is None else config, None) as (source, _):
        work = partial(_merge, job, None if config is None else source, wait)
        return isolated.call(work, "merging", PlainReporter(quiet))


# The rest runs in the child process, which alone imports the workflows.


def _check(config: ConfigSource, overrides: Sequence[Override], restart: bool) -> PlanSummary:
    from launcher.api.workflows import check as workflow
    from launcher.sweeps.loading import load_trials

    if sweep := load_trials(config, overrides):
        from launcher.api.workflows import sweep as many

        return PlanSummary(**many.public(many.check(sweep, restart)))
    return PlanSummary(**workflow.public(workflow.check(config, overrides, restart)))


def _submit(
    config: ConfigSource, overrides: Sequence[Override], restart: bool, extend: bool
) -> tuple[Status | SweepStatus, bool]:
    from launcher.api.workflows import submit as workflow
    from launcher.sweeps.loading import load_trials

    if sweep := load_trials(config, overrides, extend):
        from launcher.api.workflows import sweep as many

        reporter = PlainReporter()
        now = many.submit(sweep, reporter, partial(many.warn_of, reporter), restart=restart)
        assert isinstance(now, SweepStatus)
        return now, sweep.on_slurm
    submitted = workflow.submit(config, overrides, PlainReporter(), restart=restart, extend=extend)
    assert isinstance(submitted, workflow.Submitted)
    return submitted.status, submitted.on_slurm


def _evaluate(run: Path, overrides: Sequence[Override], against: Path | None) -> "Evaluation":
    from launcher.api.workflows import evaluate as workflow

    return workflow.evaluate(run, overrides, against, PlainReporter())


def _merge(job: dict[str, Any], config: ConfigSource | None, wait: bool) -> MergeResult:
    from launcher.api.workflows import merge as workflow

    return workflow.merge(workflow.describe(**job), config, wait, PlainReporter())
