"""The `evaluate:` and `retrain:` sections."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator

from launcher.config.fields import Duration, LocalPath, Pattern, Section, switched
from launcher.config.task_types import BUILT_IN

HIGHER_IS_BETTER = {"loss": False, "exact_match": True} | {
    name: higher for spec in BUILT_IN.values() for name, higher in spec.metrics.items()
}
"""Of the metrics that the launcher measures. Of no other is it guessed."""


class Command(Section):
    """A shell command of yours. Plain text is short for `{run: TEXT}`."""

    run: str = Field(min_length=1)
    """The command line, which bash runs."""
    folder: LocalPath = Path()
    """The command's working directory. The default is the folder of the file that names it."""


def _command(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a shell command, or null for none")
    value = {"run": value} if isinstance(value, str) else value
    # The loader makes absolute only what was given.
    return {"folder": ".", **value} if isinstance(value, dict) else value


UserCommand = Annotated[
    Command | None, BeforeValidator(_command, json_schema_input_type=Command | str | None)
]


class EvaluateConfig(Section):
    """How the base, the current model and the run's own are compared."""

    generate: NonNegativeInt = 100
    """For `sft`, the number of held-out rows for which an answer is generated, to measure
    `exact_match`. 0 turns generation off."""
    max_new_tokens: PositiveInt | None = None
    """The maximum length of a generated answer. The default is twice the length of the row's own
    answer, plus 32 tokens."""
    answer_pattern: Pattern = None
    """A regular expression that extracts the part of an answer that `exact_match` compares: its
    last match, or that match's first group."""
    command: UserCommand = None
    """A shell command, run once for each model. It prints a JSON object of further metrics."""
    gpus: NonNegativeInt | None = None
    """The number of GPUs for the evaluation job. The default is one, or none if training uses
    none."""
    time: Duration | None = None
    """The evaluation job's time limit. The default is `slurm.time`."""


EvaluateOrSwitch = Annotated[
    EvaluateConfig | None,
    BeforeValidator(switched, json_schema_input_type=EvaluateConfig | bool | None),
]


class GateConfig(Section):
    """What a new model must reach to be promoted."""

    metric: str = "loss"
    """The metric on which a new model is compared with the current one. The first model of a series
    is compared with the base."""
    margin: float = 0.0
    """How much worse than the current model a new one may be. A negative margin requires that much
    improvement."""
    higher_is_better: bool | None = None
    """Whether a higher value of the metric is better. It is required for a metric that
    `evaluate.command` reports."""
    min_rows: PositiveInt = 20
    """The minimum number of held-out rows on which the gate decides."""
    export: bool = False
    """Promote a model only if each of its exports was checked by the server that it is for."""
    at_least: dict[str, float] = Field(default_factory=dict)
    """Lower bounds that metrics must reach, such as `{exact_match: 0.6}`."""
    at_most: dict[str, float] = Field(default_factory=dict)
    """Upper bounds that metrics must not exceed, such as `{loss: 1.2}`."""

    def direction(self, known: Mapping[str, bool]) -> bool | None:
        given = self.higher_is_better
        return known.get(self.metric) if given is None else given


class RetrainConfig(Section):
    """How `retrain` keeps a series of runs."""

    min_new_rows: NonNegativeInt = 0
    """Changed data starts a run only once this many rows were not in the last run's data."""
    max_lost_share: float = Field(default=0.25, ge=0, le=1)
    """If the data lacks more than this fraction of the current model's rows, nothing is trained
    until `retrain --accept`."""
    warm_start: bool = False
    """Start from the current adapter, as long as `model` and `adapter` stay the same."""
    gate: GateConfig = GateConfig()
    keep: PositiveInt = 5
    """How many of the newest runs are kept, besides the current one and the one before it."""
    retries: NonNegativeInt = 2
    """How many times in a row a run is submitted again without progress."""
    on_promote: UserCommand = None
    """A shell command that runs after each promotion and rollback, for example to reload a
    server."""
    notify: UserCommand = Field(default=None, exclude=True)
    """A shell command that gets each outcome as JSON on stdin. It is never stored."""
    webhook: str | None = Field(default=None, exclude=True, repr=False)
    """A URL to which each outcome is posted as JSON. It is never stored or shown."""
    webhook_format: Literal["auto", "json", "slack", "discord", "teams", "google_chat"] = "auto"
    """The format of the posted body. `auto` chooses by the URL's host, and is `json` for unknown
    hosts."""

    @field_validator("webhook")
    @classmethod
    def _is_url(cls, url: str | None) -> str | None:
        # With a full stop at the end of an error, the loader does not repeat the value.
        if url is None:
            return None
        if not re.fullmatch(r"https?://[!-~]+", url):
            raise ValueError("must be a URL that starts with https:// or http://.")
        with suppress(ValueError):
            if (parts := urlsplit(url)).hostname and parts.port != 0:
                return url
        raise ValueError("has no valid host and port. In a password, write / ? # as %2F %3F %23.")
