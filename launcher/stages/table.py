"""The stages of a run, in their order. A new stage is one entry of `STAGES`.

A stage imports what it needs only when it is asked, so that `status` answers at once.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import events
from launcher.cluster import topology
from launcher.cluster.scripts import JobRequest
from launcher.config import side_jobs
from launcher.config.schema import Config
from launcher.config.side_jobs import SideJob
from launcher.data import mined
from launcher.errors import InputError
from launcher.exporting import report as export_report
from launcher.merging import report as merge_report
from launcher.runs import length, result
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan
from launcher.runs.records import Stage
from launcher.series.folder import Series, rival

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport

BEFORE_TRAINING = ("prepare", "mine")


@dataclass(frozen=True, kw_only=True)
class StageSpec:
    name: Stage
    wanted: Callable[[Config, Plan], bool]
    request: Callable[[JobRequest, Config, "CheckReport"], JobRequest]
    """What it asks of Slurm. It is given the request of a small job, to change."""
    is_done: Callable[[RunFolder, Config], bool]
    """Whether a submission of this config can skip it."""
    work: Callable[[RunFolder], object]
    """Wherever it is killed, running it again must finish it. Of a stage with ranks, it is what
    comes before them."""
    resources: Callable[[Config], SideJob] = side_jobs.of_small_job
    """Those of its own job, unless it has ranks."""
    needs: tuple[Stage, ...] = ()
    """Earlier stages whose output may have been purged since. They are then done again."""
    is_lacking: Callable[[RunFolder], bool] = lambda run: False
    """Whether a stage that needs it has to do it now."""
    outputs: Callable[[RunFolder], list[Path]] = lambda run: []
    """What it publishes in the run folder. `--restart` sets these aside."""
    damage: Callable[[RunFolder], str | None] = lambda run: None
    """What is wrong with its outputs, once it has completed."""
    has_ranks: bool = False
    """Then they complete it. Any other stage has completed when `work` returns."""
    listed_when_done: bool = True
    """Whether a submission that skips it still shows it."""
    resources_key: str = side_jobs.SHARED
    """Where the config sets its resources, for advice."""


def completed(run: RunFolder, *stages: Stage) -> bool:
    return all(run.record(stage).state == "completed" for stage in stages)


def _lacks_tokens(config: Config, plan: Plan) -> bool:
    from launcher.data.cache import Prepared

    return not Prepared.exists(plan.data.cache)


def _prepare(run: RunFolder) -> None:
    from launcher.checks.tokenized import require_trainable
    from launcher.data.prepare import summarize_all

    config, plan = run.config(), run.plan()
    summary = summarize_all(config, plan.model, plan.data, partial(print, flush=True))
    print(summary.counts(), *summary.notes, sep="\n", flush=True)
    for warning in summary.warnings:
        events.warn(warning)
    if not run.saved_step():
        require_trainable(config, plan, plan.topology or topology.planned(config))


def _mine_request(job: JobRequest, config: Config, report: "CheckReport") -> JobRequest:
    from launcher.mining import needs

    return replace(job, cpus=needs.CPUS, memory=needs.memory(report.plan))


def _lacks_mined_rows(run: RunFolder) -> bool:
    if not (config := run.config()).task.mining:
        return False
    from launcher.mining.stage import is_done

    return not is_done(run, config, run.plan())


def _is_mined(run: RunFolder, config: Config) -> bool:
    """Were the data new, training would find the rows lacking, and mine them itself."""
    is_the_same = completed(run, "mine") and run.config().task == config.task
    return _is_trained(run, config) or (is_the_same and not _lacks_mined_rows(run))


def _mine(run: RunFolder) -> None:
    from launcher.mining.stage import mine

    mine(run)


def _mined(run: RunFolder) -> list[Path]:
    return [run.mined] * mined.is_folder(run)


def _train_request(job: JobRequest, config: Config, report: "CheckReport") -> JobRequest:
    assert config.slurm
    ranks = topology.planned(config)
    return replace(
        job,
        resources=config.slurm,
        nodes=ranks.nodes,
        tasks_per_node=ranks.ranks_per_node,
        cpus=4 if ranks.gpus else 2,
        memory=report.host_memory,
    )


def _is_trained(run: RunFolder, config: Config) -> bool:
    return completed(run, "train") and length.is_trained(run)


def _check_data(run: RunFolder) -> None:
    from launcher.data.sources import verify

    try:
        verify(run.plan().data)
    except InputError as error:
        events.warn(f"{error} This run trains on the data as it was submitted.")


def _result_damage(run: RunFolder) -> str | None:
    """A result that was deleted as a whole has freed disk, as long as the merged model is there."""
    if run.holds(run.result) and run.result.is_dir():
        return result.damage(run)
    return f"{run.result} is gone" if merge_report.problem(run.merged) else None


def _merge_request(job: JobRequest, config: Config, report: "CheckReport") -> JobRequest:
    from launcher.merging.needs import memory_needed

    assert config.merge
    memory = memory_needed(report.plan.model.path, config.merge)
    return replace(job, cpus=2, memory=memory)


def _is_merged(run: RunFolder, config: Config) -> bool:
    if not (_is_trained(run, config) and completed(run, "merge")):
        return False
    from launcher.merging.stage import is_done

    return is_done(run, config)


def _merge(run: RunFolder) -> None:
    from launcher.merging.stage import merge_run

    merge_run(run)


def _merged_damage(run: RunFolder) -> str | None:
    is_there = run.holds(run.merged) and run.merged.exists()
    return merge_report.problem(run.merged) if is_there else None


def _evaluate_request(job: JobRequest, config: Config, report: "CheckReport") -> JobRequest:
    from launcher.evaluation import needs

    memory = needs.memory(config, report.plan)
    return replace(job, cpus=2, memory=memory)


def _has_scored(stage: Stage, run: RunFolder, config: Config) -> bool:
    """A result that is published again is the one that was scored."""
    if length.is_extending(run):
        return False
    return completed(run, "train", stage) and run.config().evaluate == config.evaluate


def _evaluate(run: RunFolder) -> None:
    from launcher.evaluation.stage import evaluate_run

    evaluate_run(run, rival(run))


def _export_request(job: JobRequest, config: Config, report: "CheckReport") -> JobRequest:
    from launcher.exporting import needs

    return replace(job, cpus=needs.CPUS, memory=needs.memory(report.plan))


def _is_exported(run: RunFolder, config: Config) -> bool:
    if not (_is_trained(run, config) and completed(run, "export")):
        return False
    from launcher.exporting.stage import is_done

    return is_done(run, config)


def _export(run: RunFolder) -> None:
    from launcher.exporting.stage import export_run

    export_run(run)


def _promote(run: RunFolder) -> None:
    from launcher.series.promotion import promote

    promote(run)


STAGES = [
    StageSpec(
        name="prepare",
        wanted=_lacks_tokens,
        request=lambda job, *_: replace(job, cpus=8, memory=8 * 2**30),
        is_done=_is_trained,  # A trained run needs no tokens, even if their cache is gone.
        work=_prepare,
        is_lacking=lambda run: _lacks_tokens(run.config(), run.plan()),
        listed_when_done=False,
    ),
    StageSpec(
        name="mine",
        wanted=lambda config, _: bool(config.task.mining),
        request=_mine_request,
        is_done=_is_mined,
        work=_mine,
        resources=side_jobs.of_mining,
        needs=("prepare",),
        is_lacking=_lacks_mined_rows,
        outputs=_mined,
        listed_when_done=False,
    ),
    StageSpec(
        name="train",
        wanted=lambda *_: True,
        request=_train_request,
        is_done=_is_trained,
        work=_check_data,
        needs=BEFORE_TRAINING,
        outputs=lambda run: [run.result],
        damage=_result_damage,
        has_ranks=True,
        resources_key="slurm",
    ),
    StageSpec(
        name="merge",
        wanted=lambda config, _: config.merges,
        request=_merge_request,
        is_done=_is_merged,
        work=_merge,
        resources=side_jobs.of_merge,
        resources_key=f"merge.slurm (or {side_jobs.SHARED})",
        outputs=lambda run: [run.merged],
        damage=_merged_damage,
    ),
    StageSpec(
        name="evaluate",
        wanted=lambda config, _: config.evaluate is not None,
        request=_evaluate_request,
        is_done=partial(_has_scored, "evaluate"),
        work=_evaluate,
        resources=side_jobs.of_evaluation,
    ),
    StageSpec(
        name="export",
        wanted=lambda config, _: bool(config.export),
        request=_export_request,
        is_done=_is_exported,
        work=_export,
        # A folder of that name may be the user's own.
        outputs=lambda run: [run.exports] * bool(export_report.folders(run)),
    ),
    StageSpec(
        name="promote",
        wanted=lambda config, _: Series.of(RunFolder(config.output)) is not None,
        request=lambda job, *_: job,
        is_done=partial(_has_scored, "promote"),
        work=_promote,
    ),
]


def names() -> list[Stage]:
    return [stage.name for stage in STAGES]


def spec(name: Stage) -> StageSpec:
    for stage in STAGES:
        if stage.name == name:
            return stage
    raise InputError(
        f"This run has the stage {name}, which this launcher does not know. Use the launcher "
        "that submitted it."
    )


def outputs(run: RunFolder) -> list[Path]:
    """Those of all stages, wanted or not."""
    return [path for stage in STAGES for path in stage.outputs(run)]
