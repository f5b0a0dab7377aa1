"""Which stages a run has, and what each asks of Slurm."""

from typing import TYPE_CHECKING

from launcher.cluster.scripts import JobRequest
from launcher.config.schema import Config
from launcher.config.slurm import side_job
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan
from launcher.runs.records import Stage
from launcher.stages import table

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport


def stages(config: Config, plan: Plan) -> list[Stage]:
    return [stage.name for stage in table.STAGES if stage.wanted(config, plan)]


def request(stage: Stage, config: Config, report: "CheckReport") -> JobRequest:
    run = RunFolder(config.output)
    resources = side_job(config.slurm, config.merge.slurm if config.merge else None)
    small = JobRequest(
        f"{run.path.name}-{stage}",
        resources.model_copy(update={"gpus_per_node": 0, "memory": None}),
        run.stage_log(stage),
        cpus=1,
        memory=2**30,
        requeue=config.slurm.requeue if config.slurm else True,
    )
    return table.spec(stage).request(small, config, report)
