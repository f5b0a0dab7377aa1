"""What a config can get wrong between its fields."""

import os
import shutil
from collections.abc import Iterator

from launcher import secrets
from launcher.config import export, series_rules, side_jobs, task_types
from launcher.config.fields import Conflict
from launcher.config.schema import Config
from launcher.config.slurm import Resources, SlurmConfig, split_srun

_NO_GPUS = "is given, but no GPUs are asked for. Set gpus_per_node."
EITHER = {
    "epochs": "steps",
    "warmup_ratio": "warmup_steps",
    "evals_per_epoch": "eval_steps",
    "checkpoints_per_epoch": "checkpoint_steps",
}
"""Keys of `train` that say the same in another unit."""


def conflicts(config: Config) -> Iterator[Conflict]:
    engine, slurm = config.engine, config.slurm
    yield from _train_conflicts(config)
    if engine.offload and engine.type == "ddp":
        yield ("engine.offload", "engine.type"), "needs a sharding engine: zero3 or fsdp."
    if config.model.revision and config.model.name.startswith("/"):
        yield ("model.revision", "model.name"), "is for hub models, but model.name is a folder."
    yield from job_conflicts(slurm, config.merge.slurm if config.merge else None)
    yield from task_types.conflicts(config)
    yield from series_rules.conflicts(config)
    yield from export.conflicts(config.export)
    if config.export and not config.task.converses:
        yield ("export", "task.type"), f"is for models that write text, not for {config.task.name}."
    yield from _federated_conflicts(config)
    yield from _full_conflicts(config)
    if not slurm:
        return

    if {"%", "\\"} & set(str(config.output)):
        yield (
            ("output",),
            f"{config.output} holds % or a backslash, which Slurm rewrites in the names of logs. "
            "Choose another folder.",
        )
    merge, inline = side_jobs.of_merge(config), side_jobs.is_inline(config)
    if merge.needs_gpus and not (slurm if inline else merge).gpus_per_node:
        yield (
            ("merge.device", "merge.slurm", "slurm.side_jobs"),
            f"needs a GPU in the merge's job. Set {'' if inline else 'merge.'}slurm.gpus_per_node.",
        )
    if inline and side_jobs.evaluation_gpus(config) > slurm.gpus_per_node:
        yield (
            ("evaluate.gpus", "slurm.side_jobs", "slurm.gpus_per_node"),
            "is more than the train job has, in which `side_jobs: inline` evaluates.",
        )
    if slurm.gpu_memory and not slurm.gpus_per_node:
        yield ("slurm.gpu_memory", "slurm.gpus_per_node"), _NO_GPUS
    if 0 < slurm.gpus_per_node < (engine.ranks_per_node or 0):
        yield (
            ("engine.ranks_per_node", "slurm.gpus_per_node"),
            f"{engine.ranks_per_node} ranks cannot share {slurm.gpus_per_node} GPUs. "
            "Leave it out to get one rank per GPU.",
        )
    if slurm.time and slurm.stop_margin and slurm.stop_margin >= slurm.time:
        yield (
            ("slurm.stop_margin", "slurm.time"),
            "must be shorter than slurm.time. A bare number is minutes; write seconds as 90s.",
        )


def _train_conflicts(config: Config) -> Iterator[Conflict]:
    train = config.train
    for key, other in EITHER.items():
        if getattr(train, key) and getattr(train, other):
            yield (
                (f"train.{key}", f"train.{other}"),
                f"cannot be given with train.{other}. Keep one.",
            )
    key = "early_stopping" if train.early_stopping else "keep_best"
    if getattr(train, key) and not (config.federated or config.holds_out):
        yield (
            (f"train.{key}", "data.eval", "data.eval_size"),
            "needs rows to evaluate on. Give data.eval or data.eval_size.",
        )
    if train.early_stopping and not (train.eval_steps or train.evals_per_epoch):
        yield (
            ("train.early_stopping", "train.eval_steps", "train.evals_per_epoch"),
            "needs evaluations during training. Give train.evals_per_epoch or train.eval_steps.",
        )
    over_rounds = config.federated and config.federated.schedule
    if train.min_learning_rate and (over_rounds or train.schedule) == "constant":
        schedule = "federated.schedule" if over_rounds else "train.schedule"
        yield (
            ("train.min_learning_rate", schedule),
            f"is where a decay ends, but {schedule} is constant. Use cosine or linear.",
        )
    elif train.min_learning_rate > train.learning_rate:
        yield (
            ("train.min_learning_rate", "train.learning_rate"),
            f"{train.min_learning_rate:g} is above the peak, train.learning_rate: "
            f"{train.learning_rate:g}. It is a rate, not a fraction of the peak.",
        )
    if train.loraplus_ratio and config.adapter.type != "lora":
        yield (
            ("train.loraplus_ratio", "adapter.type"),
            f"is for LoRA's B matrices, but adapter.type is {config.adapter.type}. Leave it out.",
        )


def _federated_conflicts(config: Config) -> Iterator[Conflict]:
    if not (federated := config.federated):
        return
    train = config.train
    if train.epochs:
        yield ("train.epochs", "federated"), "is not for clients. Use federated.local_epochs."
    if train.steps and federated.local_epochs:
        yield (
            ("federated.local_epochs", "train.steps"),
            "cannot be given with train.steps, which are a client's steps in a round. Keep one.",
        )
    if train.keep_best and not train.early_stopping:
        yield (
            ("train.keep_best", "federated"),
            "a federation's result is its last round, and all rounds are kept. For a client's "
            "best adapter, set federated.local_eval_size.",
        )
    if train.early_stopping:
        yield (
            ("train.early_stopping", "federated"),
            "a federation trains all of its rounds, and keeps each. For a client's best adapter, "
            "set federated.local_eval_size.",
        )
    if federated.client_ranks and federated.aggregation != "svd":
        yield (
            ("federated.client_ranks", "federated.aggregation"),
            "needs aggregation: svd, because factors of different ranks cannot be averaged.",
        )
    if config.full:
        yield ("adapter.type", "federated"), "a federation exchanges adapters, so it needs one."


def _full_conflicts(config: Config) -> Iterator[Conflict]:
    if not config.full:
        return
    if config.model.quantize:
        yield (
            ("model.quantize", "adapter.type"),
            "quantized weights cannot be trained, and adapter.type none trains them all. "
            "Leave it out, or train an adapter.",
        )
    if config.adapter.init_from:
        yield (
            ("adapter.init_from", "adapter.type"),
            "names an adapter, but adapter.type is none. Merge it, and give that as model.name.",
        )
    for key in config.adapter.model_dump(exclude={"type", "init_from"}, exclude_defaults=True):
        yield (
            (f"adapter.{key}", "adapter.type"),
            "is a setting of an adapter, but adapter.type is none. Leave it out.",
        )


def job_conflicts(slurm: SlurmConfig | None, merge: Resources | None) -> Iterator[Conflict]:
    sections = {"slurm": slurm, side_jobs.SHARED: slurm and slurm.side_resources}
    for key, resources in (sections | {"merge.slurm": merge}).items():
        if not resources:
            continue
        yield from _resource_conflicts(resources, key)
        if slurm and "cluster" in resources.model_fields_set and resources.cluster != slurm.cluster:
            yield (
                (f"{key}.cluster", "slurm.cluster"),
                "differs from slurm.cluster, but a job cannot wait for one on another cluster.",
            )
    if slurm and slurm.cluster and ("," in slurm.cluster or slurm.cluster == "all"):
        yield ("slurm.cluster",), "must name one cluster, since the jobs wait for each other."
    if slurm and slurm.scrontab and secrets.holds_secret(str([*slurm.scrontab.sbatch.values()])):
        yield ("slurm.scrontab.sbatch",), "this would write a secret into the run folder."


def _is_a_command_line(python: str) -> bool:
    """A path may have a blank too, and may exist only inside an image."""
    first, blank, _ = python.partition(" ")
    return bool(blank and not os.path.lexists(python) and ("/" not in first or shutil.which(first)))


def _resource_conflicts(resources: Resources, key: str) -> Iterator[Conflict]:
    if split_srun(resources.srun)[1]:
        yield (
            (f"{key}.srun",),
            "takes only srun's options, each as --name=value. A command that is to start Python "
            f"belongs in {key}.python, such as [apptainer, exec, IMAGE, python].",
        )
    if isinstance(resources.python, str) and _is_a_command_line(resources.python):
        yield (
            (f"{key}.python",),
            "is taken as one word. Write a command as a list: [apptainer, exec, IMAGE, python].",
        )
    if resources.gpu_type and not resources.gpus_per_node:
        yield (f"{key}.gpu_type", f"{key}.gpus_per_node"), _NO_GPUS
    stored = {"setup": resources.setup, "srun": resources.srun, "sbatch": resources.sbatch.values()}
    stored["python"] = resources.python_command if resources.python else []
    for field, texts in stored.items():
        if any(secrets.holds_secret(str(text)) for text in texts):
            yield (
                (f"{key}.{field}",),
                f"this would write a secret into the run folder. Put it under {key}.env, which "
                "hands it to the job without storing it.",
            )
