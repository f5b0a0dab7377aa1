"""The ways in: a job of the `merge` command, and the stage that follows a run's training."""

from dataclasses import replace
from pathlib import Path

from launcher import events, imports
from launcher.compat import needless
from launcher.config.merge import MergeConfig
from launcher.config.schema import Config
from launcher.errors import InputError, RunError
from launcher.merging import copies, inputs, output, replacing
from launcher.merging.inputs import MergeJob, some
from launcher.merging.report import MergeReport, read, survey
from launcher.runs.folder import RunFolder, Setup


def check(job: MergeJob) -> MergeReport | None:
    """All that can be refused without torch. Returns the report if the merge is done already."""
    inputs.check(job)
    if not (done := replacing.decide(job).done):
        copies.check(job.base.path, job.adapters)
    return done


def merge(job: MergeJob) -> tuple[MergeReport, bool]:
    """The report, and whether the merge had been done before."""
    if report := check(job):
        output.place(job.output).tidy()
        return report, True
    with output.place(job.output).claimed():
        # Another merge may have ended meanwhile, or an earlier output been put back.
        if report := replacing.decide(job).done:
            return report, True
        with imports.quickly():
            needless.import_transformers()
            from launcher.merging import pipeline

        return pipeline.run(job), False


def summary(job: MergeJob, report: MergeReport, skipped: bool) -> str:
    done = "Already merged, nothing to do:" if skipped else "Merged into"
    lines = [f"{done} {job.output}", *report.summary()]
    # Not in the report or the card, which are handed on: a name may be private too.
    if left := left_behind(job, report):
        lines.append(f"Not copied, as they are not known model files: {some(left)}.")
    return "\n".join(lines)


def left_behind(job: MergeJob, report: MergeReport) -> list[str]:
    return [name for name in job.left_behind if name not in report.files]


def warnings(job: MergeJob, report: MergeReport) -> list[str]:
    if not (strays := [name for name in job.left_behind if name in report.files]):
        return report.warnings
    return [
        *report.warnings,
        f"An earlier release copied {some(strays)} into {job.output}, though no model needs that. "
        "Before you hand the folder on, merge again with --replace.",
    ]


def options_of(run: RunFolder, config: Config) -> MergeConfig:
    options = config.merge or MergeConfig()
    setup = run.read("setup", Setup)
    # Rounding to the base's 16 bits would give another model than the one that was trained.
    if options.dtype != "auto" or not setup or setup.dtype != "float32":
        return options
    # That would be up to eight times the size of a quantized release, so it has to be asked for.
    if config.model.dtype == "auto" and setup.dequantized:
        return options
    return options.model_copy(update={"dtype": "float32"})


def merge_run(run: RunFolder) -> None:
    job = replace(_job(run, run.config()), base=inputs.pinned_base(run))
    report, skipped = merge(job)
    print(summary(job, report, skipped))
    for text in warnings(job, report):
        events.warn(text)


def is_done(run: RunFolder, config: Config) -> bool:
    """Whether RUN/merged is whole, and made from the run's adapter with these options."""
    try:
        return replacing.decide(_job(run, config)).done is not None
    except (InputError, RunError, OSError):
        return False


def is_of_result(run: RunFolder) -> bool:
    """Whether RUN/merged is just the run's adapter on the run's base, with whatever options."""
    found, made = survey(run.merged), read(run.merged)
    merged = [(Path(one.name).name, one.weight) for one in made.adapters] if made else []
    if not made or merged != [(run.adapter.name, 1)] or made.base != run.plan().model.name:
        return False
    return not found.hashed or found.about.get("weights") == inputs.result_fingerprint(run)


def refuse_obstacles(run: RunFolder, config: Config) -> None:
    """What the merge stage would refuse after all the training is refused now."""
    if run.exists() and run.adapter.is_dir() and run.plan().model.path.is_dir():
        replacing.decide(_job(run, config))
    else:
        replacing.decide_untrained(run)


def _job(run: RunFolder, config: Config) -> MergeJob:
    return MergeJob(
        adapters=[inputs.find_adapter(str(run.path))],
        base=run.plan().model,
        output=run.merged.resolve(),
        options=options_of(run, config),
        stage_of=run,
        trust_remote_code=config.model.trust_remote_code,
    )
