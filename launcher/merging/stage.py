"""The ways in: a job of the `merge` command, and the stage that follows a run's training."""

from launcher import imports
from launcher.config.merge import Merge
from launcher.merging import inputs, output
from launcher.merging.inputs import Job
from launcher.merging.report import Report
from launcher.runs.folder import RunFolder, Setup


def check(job: Job) -> Report | None:
    """All that can be refused without torch. Returns the report if the merge is done already."""
    inputs.check(job)
    return output.finished(job)


def merge(job: Job) -> tuple[Report, bool]:
    """The report, and whether the merge had been done before."""
    if report := check(job):
        output.tidy(job.output)
        return report, True
    with output.claimed(job.output):
        # Another merge may have ended meanwhile, or an earlier output been put back.
        if report := output.finished(job):
            return report, True
        with imports.quickly():
            from launcher.merging import pipeline

        return pipeline.run(job), False


def summary(job: Job, report: Report, skipped: bool) -> str:
    done = "Already merged, nothing to do:" if skipped else "Merged into"
    return "\n".join([f"{done} {job.output}", *report.summary()])


def options_of(run: RunFolder) -> Merge:
    options = run.config().merge or Merge()
    setup = run.read("setup", Setup)
    # Rounding to the base's 16 bits would give another model than the one that was trained.
    if options.dtype == "auto" and setup and setup.dtype == "float32":
        return options.model_copy(update={"dtype": "float32"})
    return options


def merge_run(run: RunFolder) -> None:
    config = run.config()
    job = Job(
        adapters=[inputs.find_adapter(str(run.path))],
        base=inputs.pinned_base(run),
        output=run.merged.resolve(),
        options=options_of(run),
        # The folder is the run's own. What lies there is a merge of fewer steps, or half of one.
        replace=True,
        trust_remote_code=config.model.trust_remote_code,
    )
    report, skipped = merge(job)
    print(
        summary(job, report, skipped), *(f"warning: {text}" for text in report.warnings), sep="\n"
    )
