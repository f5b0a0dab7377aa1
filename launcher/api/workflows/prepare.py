"""Checking and tokenizing all rows, here and now."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import install
from launcher.cluster import prefix
from launcher.config.layers import ConfigSource, Override
from launcher.config.schema import Config
from launcher.stages.settings import load_run

if TYPE_CHECKING:
    from launcher.data.prepare import Summary


def prepare(
    config: ConfigSource, overrides: Sequence[Override], say: Callable[[str], None] | None
) -> tuple["Summary", Path]:
    """The exact counts, and the folder of the tokens. Without `say`, progress is a bar."""
    loaded = load_run(config, overrides)
    from launcher.checks.problems import Problems

    settings, problems = loaded.config, Problems(loaded.place)
    with problems.gathered():
        if prefix.is_own(settings.slurm):
            install.require("Tokenizing", "Name a Python with the whole launcher in slurm.python.")
        found = prefix.call(
            settings.slurm,
            partial(_tokenize, settings, print if say else None),
            "tokenizing",
            prefix.paths_of(settings),
            here=partial(_tokenize, settings, say),
        )
    problems.stop_if_any()
    return found


def _tokenize(config: Config, say: Callable[[str], None] | None) -> tuple["Summary", Path]:
    from launcher.artifacts import hub
    from launcher.data import cache_key, rows, sources
    from launcher.data.prepare import summarize_all

    located = sources.locate(config)
    warnings = rows.check_rows(config, located)
    model, init_from = hub.pin_base(config), None
    if first := config.adapter.init_from:
        init_from = hub.pin(first, adapter=True, weights=False, key="adapter.init_from")
    data = cache_key.pin(config, model, located, init_from)
    summary = summarize_all(config, model, data, say)
    summary.warnings = warnings + summary.warnings
    return summary, data.cache
