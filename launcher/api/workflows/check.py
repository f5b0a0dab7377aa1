"""Checking a run without starting it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from launcher.config.layers import ConfigSource, Override
from launcher.sizing.strategy import engine_name
from launcher.stages.settings import load_run

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport


def check(config: ConfigSource, overrides: Sequence[Override], restart: bool) -> "CheckReport":
    loaded = load_run(config, overrides, restart)
    from launcher.stages import submission  # A mistake in the config need not wait for this.

    return submission.rehearsed(loaded, restart)


def public(report: "CheckReport") -> dict[str, Any]:
    """What `check --json` prints, and `launcher.check` returns."""
    model, choice, data = report.plan.model, report.choice, report.data
    pinned, targets, batching = report.plan.data, report.plan.targets, report.plan.batching
    return {
        "model": model.model_dump(mode="json", include={"name", "revision", "path"}),
        "parameters": report.plan.size.parameters,
        "trainable_parameters": report.plan.size.trainable,
        "targets": targets and targets.model_dump(include={"adapted", "experts", "left_out"}),
        **data.public(),
        "files": [
            f.model_dump(mode="json", include={"path", "side", "rows"}) for f in pinned.inputs
        ],
        "files_left_out": pinned.left_out,
        "steps": report.steps,
        "batching": batching and batching.model_dump(),
        "global_batch_size": report.global_batch_size,
        "lora": report.lora and report.lora.model_dump(),
        "learning_rate": report.learning_rate,
        "nodes": report.topology.nodes,
        "ranks": report.topology.ranks,
        "engine": engine_name(choice.engine),
        **choice.model_dump(exclude={"engine"}),
        "memory_per_device": report.estimates,
        "memory_counted": report.plan.size.activations is not None,
        "host_memory": report.host_memory,
        "estimated_time": report.run_time and report.run_time.model_dump(mode="json"),
        "example": [{"text": text, "trained": trained} for text, trained in data.example],
        "warnings": report.warnings,
    }
