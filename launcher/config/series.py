"""The `evaluate:` and `retrain:` sections."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator

from launcher.config.fields import Duration, LocalPath, Section, switched
from launcher.config.task_types import BUILT_IN

HIGHER_IS_BETTER = {"loss": False, "exact_match": True} | {
    name: higher for spec in BUILT_IN.values() for name, higher in spec.metrics.items()
}
"""Of the metrics that the launcher measures. Of no other is it guessed."""


class Command(Section):
    """A shell command of yours. Plain text is short for `{run: TEXT}`."""

    run: str = Field(min_length=1)
    """What bash runs."""
    folder: LocalPath = Path()
    """Its working directory. By default the folder of the file that names the command."""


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
    """For `sft`: how many held-out rows are answered, for `exact_match`. 0 turns that off."""
    max_new_tokens: PositiveInt | None = None
    """The longest answer. By default 32 tokens more than twice the length of the row's own."""
    answer_pattern: str | None = None
    """A regular expression whose last match, or its first group, is what must be equal."""
    command: UserCommand = None
    """A shell command, run once for each model. It prints a JSON object of further metrics."""
    gpus: NonNegativeInt | None = None
    """GPUs for the job. One if left out, or none if training has none."""
    time: Duration | None = None
    """The job's time limit, if not `slurm.time`."""

    @field_validator("answer_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}.") from None
        return pattern


EvaluateOrSwitch = Annotated[
    EvaluateConfig | None,
    BeforeValidator(switched, json_schema_input_type=EvaluateConfig | bool | None),
]


class GateConfig(Section):
    """What a new model must reach to be promoted."""

    metric: str = "loss"
    """The metric in which it must beat the current model, or at first the base."""
    margin: float = 0.0
    """How much worse it may be. A negative margin demands that much improvement."""
    higher_is_better: bool | None = None
    """Required for a metric of `evaluate.command`."""
    min_rows: PositiveInt = 20
    """The fewest held-out rows to judge on."""
    at_least: dict[str, float] = Field(default_factory=dict)
    """Absolute thresholds, such as `{exact_match: 0.6}`."""
    at_most: dict[str, float] = Field(default_factory=dict)
    """Likewise, such as `{loss: 1.2}`."""

    def direction(self, known: Mapping[str, bool]) -> bool | None:
        given = self.higher_is_better
        return known.get(self.metric) if given is None else given


class RetrainConfig(Section):
    """How `retrain` keeps a series of runs."""

    min_new_rows: NonNegativeInt = 0
    """Changed data starts a run only once this many rows were not in the last run's data."""
    max_lost_share: float = Field(default=0.25, ge=0, le=1)
    """Data that lacks more of the current model's rows is held until `retrain --accept`."""
    warm_start: bool = False
    """Start from the current adapter, as long as `model` and `adapter` stay the same."""
    gate: GateConfig = GateConfig()
    keep: PositiveInt = 5
    """How many of the newest runs stay, besides the current one and the one before it."""
    retries: NonNegativeInt = 2
    """How often in a row a run is submitted again without having come further."""
    on_promote: UserCommand = None
    """A shell command that follows each promotion and rollback: to reload a server."""
    notify: UserCommand = Field(default=None, exclude=True)
    """A shell command that gets each outcome as JSON on stdin. It is never stored."""
    webhook: str | None = Field(default=None, exclude=True, repr=False)
    """A URL to which each outcome is posted as JSON. It is never stored or shown."""
    webhook_format: Literal["auto", "json", "slack", "discord", "teams", "google_chat"] = "auto"
    """The body to post. `auto` goes by the URL's host, and is `json` for unknown hosts."""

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
