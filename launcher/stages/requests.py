"""Which stages a run has, and what each asks of Slurm."""

from typing import TYPE_CHECKING

from launcher.cluster import layout
from launcher.cluster.scripts import JobRequest
from launcher.config.schema import Config
from launcher.config.slurm import side_job
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan
from launcher.runs.records import Stage
from launcher.series.folder import Series

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport


def stages(config: Config, plan: Plan) -> list[Stage]:
    from launcher.data.cache import Prepared

    wanted: dict[Stage, bool] = {
        "prepare": not Prepared.exists(plan.data.cache),
        "train": True,
        "merge": config.merges,
        "evaluate": config.evaluate is not None,
        "promote": Series.of(RunFolder(config.output)) is not None,
    }
    return [stage for stage, needed in wanted.items() if needed]


def request(stage: Stage, config: Config, report: "CheckReport") -> JobRequest:
    run = RunFolder(config.output)
    name, log = f"{run.path.name}-{stage}", run.stage_log(stage)
    requeue = config.slurm.requeue if config.slurm else True
    if stage in ("prepare", "promote"):
        resources = side_job(config.slurm, config.merge.slurm if config.merge else None)
        resources = resources.model_copy(update={"gpus_per_node": 0, "memory": None})
        cpus = 8 if stage == "prepare" else 1
        return JobRequest(name, resources, log, cpus=cpus, memory=cpus * 2**30, requeue=requeue)
    if stage == "evaluate":
        from launcher.evaluation import needs

        resources, memory = needs.resources(config), needs.memory(config, report.plan)
        return JobRequest(name, resources, log, cpus=2, memory=memory, requeue=requeue)
    if stage == "merge":
        from launcher.merging.needs import memory_needed

        assert config.merge
        memory = memory_needed(report.plan.model.path, config.merge)
        resources = side_job(config.slurm, config.merge.slurm)
        return JobRequest(name, resources, log, cpus=2, memory=memory, requeue=requeue)
    assert config.slurm
    ranks = layout.planned(config)
    return JobRequest(
        name,
        config.slurm,
        log,
        ranks.nodes,
        ranks.ranks_per_node,
        cpus=4 if ranks.gpus else 2,
        memory=report.host_memory,
        requeue=requeue,
        supervises=True,
    )
