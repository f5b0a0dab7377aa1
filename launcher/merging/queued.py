"""The `merge` command once more, as a Slurm job."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from launcher.artifacts.files import read_settings
from launcher.cluster import prefix
from launcher.cluster.admission import check_resources
from launcher.cluster.jobs import queue_command
from launcher.config.layers import ConfigSource
from launcher.config.loading import load_resources
from launcher.merging.inputs import MergeJob
from launcher.merging.needs import memory_needed


def logs(job: MergeJob) -> Path:
    run = job.adapters[0].run
    return run.logs / "merge" if run else job.output.with_name(f"{job.output.name}-logs")


def queue(job: MergeJob, config: ConfigSource, wait: bool, warn: prefix.Warn) -> str:
    resources = load_resources(config)
    check_resources(resources)
    paths = {adapter.folder: "the adapter" for adapter in job.adapters}
    paths |= {job.base.path: "the base", job.output: "the output", logs(job): "the log"}
    prefix.verify(resources, paths, warn)
    if "auto_map" in read_settings(job.base.path) and not job.trust_remote_code:
        # Only transformers knows whether it can do without that code. Ask it before the wait.
        with suppress(prefix.OutOfReach):
            prefix.call(resources, partial(_try_base, job), "reading the base's config", {})
    options = job.options.model_dump(mode="json", exclude={"slurm", "compare"})
    options |= {"base": job.base.name, "revision": job.base.revision, "output": job.output}
    switches = {
        "compare": job.options.compare,
        "replace": job.replace,
        "trust-remote-code": job.trust_remote_code,
    }
    arguments = ["merge", *(str(adapter.folder) for adapter in job.adapters)]
    arguments += [f"--{key.replace('_', '-')}={value}" for key, value in options.items() if value]
    arguments += [f"--weight={adapter.weight}" for adapter in job.adapters]
    arguments += [f"--import={module}" for module in job.imports]
    arguments += [f"--{name}" for name, on in switches.items() if on]
    whole = bool(job.adapters[0].why_not_streamed)
    memory = memory_needed(job.base.path, job.options, whole=whole)
    return queue_command(arguments, resources, memory=memory, logs=logs(job), wait=wait)


def _try_base(job: MergeJob) -> None:
    from launcher.merging import skeleton

    skeleton.import_tuners(job.imports)
    skeleton.base_config(job)
