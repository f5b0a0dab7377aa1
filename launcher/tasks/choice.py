"""The task that a config asks for, on a loaded model."""

from pkgutil import resolve_name

import torch
from torch import nn

from launcher.config.schema import Config
from launcher.data.cache import Prepared
from launcher.distributed.world import World
from launcher.runs.plan import Plan
from launcher.tasks.task import Task, TaskInputs


def task_for(
    config: Config,
    plan: Plan,
    data: Prepared,
    model: nn.Module,
    dtype: torch.dtype,
    world: World,
) -> Task:
    build = resolve_name(config.task.implementation)
    task: Task = build(TaskInputs(config, plan.model, plan.other_models, data, model, dtype, world))
    return task
