"""`merge`: fold adapters into their base, here or in a Slurm job."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from launcher.cli.console import out, print_json, warn
from launcher.cli.options import Json
from launcher.config.merge import MergeConfig
from launcher.errors import InputError, RunError
from launcher.merging import inputs, stage
from launcher.merging.inputs import AdapterFiles, MergeJob
from launcher.merging.report import read_complete


def _option(field: str) -> Any:
    return typer.Option(
        f"--{field.replace('_', '-')}", help=MergeConfig.model_fields[field].description
    )


def merge(
    adapters: Annotated[
        list[str],
        typer.Argument(
            metavar="ADAPTER...", help="PEFT folders, hub names, run folders or their checkpoints."
        ),
    ],
    base: Annotated[
        str | None, typer.Option(help="The base model, in place of the one that the adapter names.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="The base's revision on the hub.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="ADAPTER-merged by default; for a run, RUN/merged.")
    ] = None,
    weight: Annotated[
        list[float] | None, typer.Option(help="A factor on an adapter's update. Give one for each.")
    ] = None,
    dtype: Annotated[str | None, _option("dtype")] = None,
    format: Annotated[str | None, _option("format")] = None,
    max_shard_size: Annotated[str | None, _option("max_shard_size")] = None,
    device: Annotated[str | None, _option("device")] = None,
    compare: Annotated[bool, _option("compare")] = False,
    replace: Annotated[
        bool,
        typer.Option("--replace", help="Replace an earlier merge, once the new one is checked."),
    ] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the model's own Python code run.")
    ] = False,
    imports: Annotated[
        list[str] | None,
        typer.Option(
            "--import", metavar="MODULE", help="A module that registers a tuner with PEFT."
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="Queue the merge, with the Slurm resources in this file.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Follow a queued merge to its end.")] = False,
    as_json: Json = False,
) -> None:
    if weight and len(weight) != len(adapters):
        raise InputError(
            f"Give --weight once for each adapter: {len(adapters)} times, not {len(weight)}."
        )
    found = list(map(inputs.find_adapter, adapters, weight or [1.0] * len(adapters)))
    home = found[0].run
    run = home.config() if home else None
    given = {
        "dtype": dtype,
        "format": format,
        "max_shard_size": max_shard_size,
        "device": device,
        "compare": compare,
    }
    job = MergeJob(
        adapters=found,
        options=_options(stage.options_of(home, run) if home and run else None, given),
        output=(output or _default_output(adapters, found[0])).expanduser().resolve(),
        base=inputs.find_base(found, base, revision),
        replace=replace,
        # Not the run's own setting: whoever made that folder would decide what runs here.
        trust_remote_code=trust_remote_code,
        imports=tuple(imports or ()),
    )
    if config and not stage.check(job):
        from launcher.merging import queued

        job_id, logs = queued.queue(job, config, wait), queued.logs(job)
        if not wait:
            result = {"state": "pending", "output": job.output, "job": job_id, "logs": logs}
            if as_json:
                print_json(result)
            else:
                out.print(f"Queued as job {job_id}. Its log will be in {logs}")
            return
        report, skipped = read_complete(job.output), False
        if not report or report.fingerprint != job.fingerprint:
            raise RunError(f"Job {job_id} ended without writing {job.output}. See {logs}")
    else:
        # Slurm ends jobs this way, and Python would leave the unfinished files behind.
        usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: The merge was stopped."))
        try:
            report, skipped = stage.merge(job)
        finally:
            signal.signal(signal.SIGTERM, usual)
    for text in (warnings := stage.warnings(job, report)):
        warn(text)
    if as_json:
        result = {"state": "completed", "output": job.output, "skipped": skipped}
        told = {"warnings": warnings, "left_behind": stage.left_behind(job, report)}
        print_json(result | report.model_dump() | told)
    else:
        out.print(stage.summary(job, report, skipped))


def _options(of_run: MergeConfig | None, given: dict[str, Any]) -> MergeConfig:
    """A run's own `merge:` section holds for what the command line leaves out."""
    defaults = of_run.model_dump(mode="json", exclude={"slurm", "device"}) if of_run else {}
    try:
        return MergeConfig.model_validate(
            defaults | {key: value for key, value in given.items() if value}
        )
    except ValidationError as error:
        problems = (
            f"--{str(e['loc'][0]).replace('_', '-')} {e['input']}: "
            f"{e['msg'].removeprefix('Value error, ')}."
            for e in error.errors()
        )
        raise InputError(*problems) from None


def _default_output(names: list[str], adapter: AdapterFiles) -> Path:
    if len(names) > 1:
        raise InputError("Several adapters need an --output.")
    path = Path(names[0]).expanduser().resolve()
    if adapter.run and path == adapter.run.path:
        return adapter.run.merged
    if adapter.run and adapter.folder.is_relative_to(adapter.run.checkpoints):
        return adapter.run.path / f"{adapter.folder.name}-merged"
    return Path(f"{adapter.folder if path.exists() else path.name}-merged")
