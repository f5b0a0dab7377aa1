"""The merged model's README.md: where it came from, and how it was checked."""

import re
from typing import Any

import yaml

from launcher.merging.inputs import AdapterFiles, MergeJob
from launcher.merging.report import MergeReport


def model_card(job: MergeJob, report: MergeReport) -> str:
    metadata: dict[str, Any] = {"library_name": "transformers"}
    # The hub refuses a card whose base is a path.
    if job.base.revision:
        metadata["base_model"] = job.base.name
    facts = {
        "base": {
            "name": job.base.name,
            "revision": job.base.revision
            or f"a folder with the fingerprint {job.base.fingerprint}",
        },
        "adapters": [_describe(adapter) for adapter in job.adapters],
        "merge": report.options,
    }
    text = _yaml(facts)
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    checks = "".join(f"- {line}\n" for line in report.summary())
    return (
        f"---\n{_yaml(metadata)}---\n\n# Merged model\n\n"
        f"A base model with its adapter merged in by launcher {report.launcher_version}. "
        f"The base's licence applies.\n\n{checks}\n{fence}yaml\n{text}{fence}\n"
    )


def _describe(adapter: AdapterFiles) -> dict[str, Any]:
    settings = {key: value for key, value in adapter.config.items() if value}
    facts: dict[str, Any] = {"name": adapter.name, "weight": adapter.weight, "settings": settings}
    if not adapter.run:
        return facts | {"data": "not recorded with the adapter"}
    config = adapter.run.config().model_dump(mode="json", exclude_none=True)
    facts |= {section: config[section] for section in ("task", "data", "train")}
    return facts | {"data_fingerprints": adapter.run.plan().data.fingerprints}


def _yaml(data: dict[str, Any]) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)
