"""Merging adapters into their base, here or in a Slurm job."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher import install
from launcher.api.options import validated
from launcher.api.reporting import Reporter
from launcher.api.results import MergeResult
from launcher.config.layers import ConfigSource
from launcher.config.merge import MergeConfig
from launcher.errors import InputError, RunError
from launcher.merging import inputs, stage
from launcher.merging.inputs import AdapterFiles, MergeJob
from launcher.merging.report import MergeReport, read_complete


def describe(
    adapters: list[str],
    *,
    weights: Sequence[float] | None,
    base: str | None,
    revision: str | None,
    output: Path | None,
    options: dict[str, Any],
    replace: bool,
    trust_remote_code: bool,
    imports: Sequence[str],
) -> MergeJob:
    """Find the adapters and their base. `options` are keys of a config's `merge:` section."""
    if weights and len(weights) != len(adapters):
        raise InputError(
            f"Give --weight once for each adapter: {len(adapters)} times, not {len(weights)}."
        )
    found = list(map(inputs.find_adapter, adapters, weights or [1.0] * len(adapters)))
    home = found[0].run
    return MergeJob(
        adapters=found,
        options=_options(stage.options_of(home, home.config()) if home else None, options),
        output=(output or _default_output(adapters, found[0])).expanduser().resolve(),
        base=inputs.find_base(found, base, revision),
        replace=replace,
        # Not the run's own setting: whoever made that folder would decide what runs here.
        trust_remote_code=trust_remote_code,
        imports=tuple(imports),
    )


def merge(
    job: MergeJob, config: ConfigSource | None, wait: bool, reporter: Reporter
) -> MergeResult:
    """With `config`, in a job that has its Slurm resources."""
    if not config or stage.check(job):
        if install.missing() and not stage.check(job):
            advice = "Queue it with --config and a file that has a `slurm:` section with `python`."
            install.require("Merging on this machine", advice)
        # Slurm ends jobs this way, and Python would leave the unfinished files behind.
        usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: The merge was stopped."))
        try:
            return _completed(job, *stage.merge(job), reporter)
        finally:
            signal.signal(signal.SIGTERM, usual)
    from launcher.merging import queued

    job_id, logs = queued.queue(job, config, wait, reporter.warn), queued.logs(job)
    if not wait:
        summary = f"Queued as job {job_id}. Its log will be in {logs}"
        return MergeResult("pending", job.output, summary, job=job_id, logs=logs)
    report = read_complete(job.output)
    if not report or report.fingerprint != job.fingerprint:
        raise RunError(f"Job {job_id} ended without writing {job.output}. See {logs}")
    return _completed(job, report, False, reporter)


def _completed(
    job: MergeJob, report: MergeReport, skipped: bool, reporter: Reporter
) -> MergeResult:
    for text in (warnings := stage.warnings(job, report)):
        reporter.warn(text)
    return MergeResult(
        "completed",
        job.output,
        stage.summary(job, report, skipped),
        skipped=skipped,
        report=report.model_dump(),
        warnings=warnings,
        left_behind=stage.left_behind(job, report),
    )


def _options(of_run: MergeConfig | None, given: dict[str, Any]) -> MergeConfig:
    """A run's own `merge:` section holds for what is not given."""
    defaults = of_run.model_dump(mode="json", exclude={"slurm", "device"}) if of_run else {}
    return validated(MergeConfig, defaults | {key: one for key, one in given.items() if one})


def _default_output(names: list[str], adapter: AdapterFiles) -> Path:
    if len(names) > 1:
        raise InputError("Several adapters need an --output.")
    path = Path(names[0]).expanduser().resolve()
    if adapter.run and path == adapter.run.path:
        return adapter.run.merged
    if adapter.run and adapter.folder.is_relative_to(adapter.run.checkpoints):
        return adapter.run.path / f"{adapter.folder.name}-merged"
    return Path(f"{adapter.folder if path.exists() else path.name}-merged")
