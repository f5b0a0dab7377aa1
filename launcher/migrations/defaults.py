"""Runs and series that began under the first release's defaults, which they keep.

Their default targets were `all-linear`. The checks resolve that, and the plan holds the result.
"""

from dataclasses import replace
from typing import Any

from launcher.artifacts.usage import FIRST_MAX_LENGTH
from launcher.config.loading import Loaded
from launcher.config.schema import Config

_FIRST = {
    "data.max_length": FIRST_MAX_LENGTH,
    "data.split_by": "row",
    "data.train_on_eval": True,
    "train.learning_rate": 2e-4,
}
_OF_ONE_RUN = {"federated.leave_out_non_finite": True}
"""A series does not hand these on to its next run."""


def kept_from(begun: Config, loaded: Loaded, series: bool) -> Loaded:
    """The config with the old default for each key that it leaves out, and that `begun` had so."""
    config = loaded.config
    if (begun.task.type, begun.full) != (config.task.type, config.full):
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
