"""What a config must be to make a series."""

from dataclasses import replace
from typing import TYPE_CHECKING

from launcher.checks.disk import require_writable
from launcher.config.loading import Loaded
from launcher.config.merge import MergeConfig
from launcher.config.series import EvaluateConfig
from launcher.errors import InputError
from launcher.runs.folder import RunFolder
from launcher.series.folder import Series

if TYPE_CHECKING:
    from launcher.data.summary import Summary


def for_series(loaded: Loaded) -> Loaded:
    """The config with all stages switched on, or why it cannot make a series."""
    config, series = loaded.config, Series(loaded.config.output)
    evaluate = config.evaluate or EvaluateConfig()
    problems = {}
    if RunFolder(config.output).exists():
        problems["output"] = "holds a single run. A series needs a folder of its own."
    if series.link.exists() and not (series.link.is_symlink() and series.exists()):
        problems["output"] = f"{series.link} is not the launcher's link. Move it away."
    if not (config.holds_out or evaluate.command):
        problems["data"] = "the gate needs held-out rows. Give data.eval or data.eval_size."
    elif not config.holds_out and config.retrain.gate.metric == "loss":
        problems["retrain.gate.metric"] = "without held-out rows, name one of evaluate.command's."
    for source in config.data.all_sources:
        root, recursive, _ = source.path.partition("/**")
        if config.output.is_relative_to(root if recursive else source.path):
            problems["output"] = f"lies inside {source.path}, so runs would count as new data."
    if problems:
        raise InputError(*(f"{loaded.place(key)}: {key}: {text}" for key, text in problems.items()))
    require_writable(config.output)
    merge = config.merge if "merge" in config.model_fields_set or config.full else MergeConfig()
    return replace(loaded, config=config.model_copy(update={"evaluate": evaluate, "merge": merge}))


def require_enough_rows(loaded: Loaded, data: "Summary") -> None:
    config, rows = loaded.config, data.eval_rows or data.eval_examples
    least = config.retrain.gate.min_rows
    if config.holds_out and rows < least:
        key = "data.eval_size" if config.data.eval_size else "data.eval"
        raise InputError(
            f"{loaded.place(key)}: {key}: the gate would judge on {'' if data.exact else 'about '}"
            f"{rows:,} rows with different prompts, and needs {least:,}. If the data is whole, "
            "hold out more, or lower retrain.gate.min_rows."
        )
