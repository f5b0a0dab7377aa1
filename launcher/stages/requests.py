"""Which stages a run has, and what each asks of Slurm."""

from dataclasses import replace
from typing import TYPE_CHECKING

from launcher.cluster.scripts import JobRequest
from launcher.config.schema import Config
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan
from launcher.runs.records import Stage
from launcher.stages import table

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport


def stages(config: Config, plan: Plan) -> list[Stage]:
    return [stage.name for stage in table.STAGES if stage.wanted(config, plan)]


def place(stage: Stage) -> int:
    return table.names().index(stage)


def request(stage: Stage, config: Config, report: "CheckReport") -> JobRequest:
    run, spec = RunFolder(config.output), table.spec(stage)
    small = JobRequest(
        f"{run.path.name}-{stage}",
        spec.resources(config),
        run.stage_log(stage),
        cpus=1,
        memory=2**30,
        requeue=config.slurm.requeue if config.slurm else True,
        supervises=True,
    )
    return spec.request(small, config, report)


def inline(stages: list[Stage], config: Config, report: "CheckReport") -> JobRequest:
    """The train job, with memory enough for each of these stages."""
    memory = max(request(stage, config, report).memory or 0 for stage in stages)
    return replace(request("train", config, report), memory=memory)
