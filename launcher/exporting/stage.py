"""The ways in: the `export` command, and the stage that follows a run's training."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from launcher import imports
from launcher.artifacts import card
from launcher.artifacts.damage import CARD
from launcher.compat import needless
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.exporting import needs
from launcher.exporting.output import ExportJob, jobs_of
from launcher.exporting.report import REPORT_FILE, ExportReport
from launcher.runs.folder import RunFolder
from launcher.version import __version__

if TYPE_CHECKING:
    from launcher.exporting.reference import Reference
    from launcher.exporting.work import ExportWork

_MODULES = {"gguf": "gguf_model", "ollama": "ollama", "vllm": "vllm"}


def export(jobs: Sequence[ExportJob]) -> Iterator[tuple[ExportJob, ExportReport, bool]]:
    """Of one run. Each comes with its report, and whether it had been done before."""
    for job in jobs:
        job.place.tidy()
    done = [job.done() for job in jobs]
    due = [job for job, report in zip(jobs, done, strict=True) if not report]
    for job in due:
        job.removable()
        needs.require_servable(job.run, job.settings)
    reference = _reference(due) if due else None
    for job, report in zip(jobs, done, strict=True):
        if report:
            yield job, report, True
        else:
            assert reference
            yield job, _written(job, reference), False


def export_run(run: RunFolder) -> None:
    """The export stage."""
    for job, report, skipped in export(jobs_of(run, run.config())):
        print(summary(job, report, skipped), flush=True)


def is_done(run: RunFolder, config: Config) -> bool:
    with suppress(InputError, OSError):
        return all(job.done() for job in jobs_of(run, config))
    return False


def summary(job: ExportJob, report: ExportReport, skipped: bool) -> str:
    first = f"{'Already exported, nothing to do:' if skipped else 'Exported to'} {job.output}"
    return "\n".join([first, *report.summary(), f"To serve it, from there: {report.command}"])


def _reference(jobs: Sequence[ExportJob]) -> "Reference":
    print("asking the trained model", flush=True)
    with imports.quickly():
        needless.import_transformers()
        from launcher.exporting.reference import Reference

    prompts = max(job.settings.prompts for job in jobs)
    fold = any(job.settings.is_adapter for job in jobs)
    return Reference.of(jobs[0].run, jobs[0].config, prompts, fold)


def _written(job: ExportJob, reference: "Reference") -> ExportReport:
    from launcher.exporting.work import ExportWork

    report = ExportReport(launcher_version=__version__, name=job.settings.name)
    with job.staged() as (folder, scratch):
        work = ExportWork(job, reference, folder, scratch, report)
        import_module(f"launcher.exporting.{_MODULES[job.settings.format]}").export(work)
        (folder / CARD).write_text(_card(work), encoding="utf-8")
        (folder / REPORT_FILE).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return report


def _card(work: "ExportWork") -> str:
    settings, report = work.settings, work.report
    library = {"library_name": "peft" if settings.format == "vllm" else "gguf"}
    base = " BASE stands for the base model." * ("BASE" in report.command)
    sections = {
        "Use": f"Give this in the folder.{base}\n\n{card.fenced(report.command, 'sh')}",
        "The check against the trained model": card.listed(report.summary()),
    }
    what = "An adapter for" if settings.is_adapter else "A fine-tuned"
    return work.card.text(what, library | {"pipeline_tag": "text-generation"}, sections)
