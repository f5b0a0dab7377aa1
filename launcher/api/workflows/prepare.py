"""Checking and tokenizing all rows, here and now."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.config.layers import ConfigSource, Override
from launcher.stages.settings import load_run

if TYPE_CHECKING:
    from launcher.data.prepare import Summary


def prepare(
    config: ConfigSource, overrides: Sequence[Override], say: Callable[[str], None] | None
) -> tuple["Summary", Path]:
    """The exact counts, and the folder of the tokens. Without `say`, progress is a bar."""
    loaded = load_run(config, overrides)
    from launcher.artifacts import hub
    from launcher.checks.problems import Problems
    from launcher.data import cache_key, rows, sources
    from launcher.data.prepare import summarize_all

    settings, problems = loaded.config, Problems(loaded.place)
    with problems.gathered():
        located = sources.locate(settings)
        warnings = rows.check_rows(settings, located)
        model, init_from = hub.pin_base(settings), None
        if first := settings.adapter.init_from:
            init_from = hub.pin(first, adapter=True, weights=False, key="adapter.init_from")
        data = cache_key.pin(settings, model, located, init_from)
        summary = summarize_all(settings, model, data, say)
    problems.stop_if_any()
    summary.warnings = warnings + summary.warnings
    return summary, data.cache
