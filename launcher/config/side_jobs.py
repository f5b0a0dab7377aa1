"""What the jobs that do not train ask of Slurm."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from launcher.config.schema import Config
from launcher.config.series import EvaluateConfig
from launcher.config.slurm import Resources, SlurmConfig, is_size, without_sizes

SHARED = "slurm.side_jobs"

_OF_THE_SITE = {"cluster", "partition", "account", "qos", "gpu_request", "setup", "python"}


class SideJob(Resources):
    key: str = SHARED
    """The section that the user changes if the cluster refuses the job."""
    computes_on_gpus: bool = False
    """If not, it holds GPUs only because its queue demands them."""
    concessions: list[dict[str, Any]] = Field(default_factory=list)
    """What the job may take over from training, one after the other, if the cluster demands it."""

    @property
    def needs_gpus(self) -> bool:
        return self.computes_on_gpus

    def conceding(self) -> Iterator["SideJob"]:
        job = self
        for change in self.concessions:
            if job != (job := job.model_copy(update=change)):
                yield job


def side_job(slurm: SlurmConfig | None, own: Resources | None = None) -> SideJob:
    """The site's settings without training's size, under `slurm.side_jobs`, under `merge.slurm`."""
    site = slurm or SlurmConfig()
    values: dict[str, Any] = site.model_dump(include=_OF_THE_SITE) | {
        "time": site.time and min(site.time, 4 * 3600),
        "env": site.env,
        "sbatch": {k: v for k, v in site.sbatch.items() if v is False or not is_size(k)},
        "srun": without_sizes(site.srun),
    }
    named: set[str] = set()
    for layer in filter(None, (site.side_resources, own)):
        joined = {key: values[key] | getattr(layer, key) for key in ("env", "sbatch")}
        values |= {key: getattr(layer, key) for key in layer.model_fields_set} | joined
        named |= layer.model_fields_set
    if not values.get("gpus_per_node"):
        values["gpu_type"] = None
    # What suits training's partition says nothing about another.
    same = site if values["partition"] == site.partition else Resources()
    concessions = [] if "constraint" in named else [{"constraint": same.constraint}]
    concessions += [] if "gpus_per_node" in named else _gpus_of(same)
    key = "merge.slurm" if own else SHARED
    values |= {"key": key, "concessions": concessions}
    return SideJob.model_construct(**values)


def is_inline(config: Config) -> bool:
    return bool(config.slurm and config.slurm.side_jobs == "inline")


def in_the_train_job(config: Config) -> SideJob:
    """Of these, the step of an inline stage takes its interpreter and srun's options."""
    job = side_job(config.slurm and config.slurm.model_copy(update={"side_jobs": None}))
    return job.model_copy(update={"key": "slurm"})


def of_merge(config: Config) -> SideJob:
    job = side_job(config.slurm, config.merge.slurm if config.merge else None)
    on_gpu = bool(config.merge and config.merge.device != "cpu")
    return job.model_copy(update={"computes_on_gpus": on_gpu})


def of_small_job(config: Config) -> SideJob:
    """Without `slurm.side_jobs`, it goes where the merge goes, less the merge's memory and GPUs."""
    if config.slurm and config.slurm.side_resources:
        return side_job(config.slurm)
    merge = of_merge(config)
    sizes = {"gpus_per_node": 0, "gpu_type": None, "memory": None, "computes_on_gpus": False}
    return merge.model_copy(update=sizes | {"concessions": merge.concessions + _gpus_of(merge)})


def evaluation_gpus(config: Config) -> int:
    asked = (config.evaluate or EvaluateConfig()).gpus
    return min(config.slurm.gpus_per_node, 1) if config.slurm and asked is None else asked or 0


def of_evaluation(config: Config) -> SideJob:
    return _of_inference(
        config, evaluation_gpus(config), (config.evaluate or EvaluateConfig()).time
    )


def of_mining(config: Config) -> SideJob:
    return _of_inference(config, min(config.slurm.gpus_per_node, 1) if config.slurm else 0, None)


def _of_inference(config: Config, gpus: int, time: int | None) -> SideJob:
    """One that needs a GPU stays on training's kind of node, unless the side jobs have GPUs."""
    slurm = config.slurm or SlurmConfig()
    shared = slurm.side_resources
    changes: dict[str, Any] = {"computes_on_gpus": gpus > 0}
    if gpus and not (shared and shared.gpus_per_node):
        job = in_the_train_job(config)
        changes["key"] = SHARED
        changes |= slurm.model_dump(include={"gpu_type", "constraint"})
    else:
        job, time = side_job(slurm), time or (shared.time if shared else None)
    changes["concessions"] = [c for c in job.concessions if c.get("gpus_per_node", gpus) >= gpus]
    changes |= {"gpus_per_node": max(gpus, job.gpus_per_node), "time": time or slurm.time}
    return job.model_copy(update=changes)


def _gpus_of(job: Resources) -> list[dict[str, Any]]:
    """Some queues demand a GPU, and some all those of a node."""
    counts = dict.fromkeys([1, job.gpus_per_node] if job.gpus_per_node else [])
    return [{"gpus_per_node": count, "gpu_type": job.gpu_type} for count in counts]
