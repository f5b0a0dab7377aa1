"""Checking and tokenizing all rows, here and now."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import install
from launcher.checks.shared import inputs
from launcher.cluster import prefix
from launcher.config.layers import ConfigSource, Override
from launcher.config.loading import Loaded
from launcher.config.schema import Config
from launcher.stages.settings import load_run
from launcher.sweeps.loading import load_trials

if TYPE_CHECKING:
    from launcher.data.prepare import Summary


def prepare(
    config: ConfigSource, overrides: Sequence[Override], say: Callable[[str], None] | None
) -> tuple["Summary", Path]:
    """The exact counts, and the folder of the tokens. Without `say`, progress is a bar.

    Of a sweep it tokenizes what any trial needs, and returns the first trial's.
    """
    sweep = load_trials(config, overrides)
    runs = [trial.loaded for trial in sweep.trials] if sweep else [load_run(config, overrides)]
    distinct = {repr(inputs(loaded.config)): loaded for loaded in runs}
    first, *_ = (_prepare(loaded, say) for loaded in distinct.values())
    return first


def _prepare(loaded: Loaded, say: Callable[[str], None] | None) -> tuple["Summary", Path]:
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
