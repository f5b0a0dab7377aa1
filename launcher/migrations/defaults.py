"""Runs and series that began under the first release's defaults, which they keep."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from launcher.config.loading import Loaded
from launcher.errors import InputError
from launcher.migrations.runs import FIRST_MAX_LENGTH
from launcher.runs.folder import RunFolder

if TYPE_CHECKING:
    from launcher.checks.report import Report

_FIRST = {
    "data.max_length": FIRST_MAX_LENGTH,
    "data.split_by": "row",
    "data.train_on_eval": True,
    "train.learning_rate": 2e-4,
}
_OF_ONE_RUN = {"federated.leave_out_non_finite": True}
"""A series does not hand these on to its next run."""


def as_begun(loaded: Loaded, run: RunFolder, series: bool = False) -> Loaded:
    """The config with the old default for each key that it leaves out, and that `run` had so."""
    try:
        plan, begun, config = run.plan(), run.config(), loaded.config
    except InputError:
        return loaded
    if plan.defaults > 1 or (begun.task.type, begun.full) != (config.task.type, config.full):
        return loaded
    kept: dict[str, Any] = {}
    for key, value in (_FIRST if series else _FIRST | _OF_ONE_RUN).items():
        section, name = key.split(".")
        then, now = getattr(begun, section), getattr(config, section)
        if (
            then
            and now
            and key not in loaded.given
            and getattr(now, name) != value == getattr(then, name)
        ):
            kept[key] = value
            config = config.model_copy(update={section: now.model_copy(update={name: value})})
    return replace(loaded, config=config, kept=kept)


def note_kept(loaded: Loaded, report: "Report") -> None:
    if loaded.kept is not None:
        report.plan.defaults = 1
    if loaded.kept:
        keys = ", ".join(f"{key}: {json.dumps(value)}" for key, value in loaded.kept.items())
        report.data.notes.append(
            f"An earlier launcher began this, and its defaults stay: {keys}. See CHANGELOG.md."
        )
