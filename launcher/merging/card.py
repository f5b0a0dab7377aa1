"""The merged model's README.md: where it came from, how to use it, and how it was checked."""

import re
from pathlib import Path

from launcher.artifacts import card, snippets
from launcher.artifacts.card import Card
from launcher.artifacts.findable import hub_name
from launcher.merging.inputs import MergeJob
from launcher.merging.report import MergeReport
from launcher.runs.card import of_run


def model_card(job: MergeJob, report: MergeReport, folder: Path) -> str:
    facts = _of_run(job) or Card(job.base, hub_name(job.base))
    adapters = [card.of_adapter(one.config) for one in job.adapters]
    if job.weighted:
        pairs = zip(job.adapters, adapters, strict=True)
        facts.settings["adapters"] = [{"weight": one.weight} | shown for one, shown in pairs]
    else:
        facts.settings["adapter"] = adapters[0]
    return text(facts, report, folder)


def text(facts: Card, report: MergeReport, folder: Path) -> str:
    metadata, sections = snippets.usage(folder, folder)
    return facts.text(
        "A fine-tuned", metadata, sections | {"The merge": card.listed(report.summary())}
    )


def _of_run(job: MergeJob) -> Card | None:
    """A run's settings and scores hold only for its own adapter on its own base."""
    adapter = job.adapters[0]
    if job.weighted or not (run := adapter.run) or not (plan := run.stored_plan()):
        return None
    if plan.model.fingerprint != job.base.fingerprint:
        return None
    step = re.fullmatch(r"step-(\d+)", adapter.folder.name)
    is_checkpoint = step and adapter.folder.parent == run.checkpoints
    facts = of_run(run, int(step[1]) if step and is_checkpoint else None)
    if not (adapter.is_result or is_checkpoint):
        facts.scores = {}
    return facts
