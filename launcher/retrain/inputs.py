"""What a run of the series would be made from now, and how that differs from an earlier one."""

import json
from dataclasses import dataclass
from typing import Any

import xxhash

from launcher.artifacts import hub
from launcher.artifacts.pinned import PinnedModel
from launcher.cluster import prefix
from launcher.config.schema import Config
from launcher.data import sources
from launcher.data.listing import some
from launcher.errors import InputError
from launcher.retrain import snapshot
from launcher.retrain.snapshot import FilePrefix
from launcher.runs import identity
from launcher.runs.folder import RunFolder
from launcher.series.history import Inputs


@dataclass(frozen=True)
class Found:
    inputs: Inputs
    base: PinnedModel
    parts: list[FilePrefix]
    warnings: list[str]
    lasting: list[str]
    """Warnings of what no later `retrain` sets right."""

    def has_base_of(self, run: RunFolder, before: Inputs) -> bool:
        plan = run.stored_plan()
        return before.base == self.inputs.base and not (plan and hub.differ(plan.model, self.base))


@prefix.through
def find(config: Config) -> Found:
    data = sources.locate(config, often=True)
    parts, warnings = snapshot.parts(data)
    lasting = []
    if data.strays:  # `retrain` shows no plan, and would pass over new files for ever.
        lasting.append(
            f"These files are in no split of their folder, and are not used: {some(data.strays)}. "
            "To use them, name the files with a glob."
        )
    base = hub.pin_base(config)
    start = config.adapter.init_from and hub.pin(
        config.adapter.init_from, adapter=True, weights=False, key="adapter.init_from"
    )
    # Without the defaults, so that a release which adds a key starts no run.
    merge = config.merge and config.merge.model_dump(exclude_defaults=True, exclude={"slurm"})
    exports = [
        one.model_dump(exclude_defaults=True, exclude={"llama_cpp"}) for one in config.export
    ]
    assert config.evaluate
    evaluate = config.evaluate.model_dump(exclude_defaults=True, exclude={"gpus", "time"})
    contents = [part.fingerprint() for part in parts]
    # Another retriever finds other rows.
    contents += [one.fingerprint for one in hub.pin_others(config, weights=False).values()]
    inputs = Inputs(
        data=snapshot.fingerprint([part.file for part in parts], contents),
        base=_digest(base.fingerprint, start and start.fingerprint),
        settings=_digest(data.template, config.data.eval_size, merge, *exports),
        evaluation=_digest(evaluate, config.retrain.gate.model_dump(exclude_defaults=True)),
    )
    return Found(inputs, base, parts, data.warnings + warnings + lasting, lasting)


def changed_setup(run: RunFolder, before: Inputs, config: Config, found: Found) -> list[str]:
    """Why the run is not one of this config, whatever its data."""
    if not before.data:
        return [f"what {run.path.name} was made from is not known"]
    now = found.inputs
    changes = ["the base model has changed"] * (not found.has_base_of(run, before))
    changes += ["the template, split, merge or export has changed"] * (
        before.settings != now.settings
    )
    if run.exists():
        stored = run.config()
        if not stored.task.is_comparable_with(config.task) and run.result.exists():
            raise InputError("task.type: models of two tasks cannot be compared. Use a new output.")
        tokens = [
            (one.data.template, one.data.system_prompt, one.model.new_tokens)
            for one in (stored, config)
        ]
        if config.task.has_reference_model and tokens[0] != tokens[1] and run.result.exists():
            raise InputError(
                f"data.template: {config.task.name.upper()} models compare only on the same "
                "tokens, so neither this nor model.new_tokens can change within a series, and nor "
                "can data.system_prompt. Use a new output."
            )
        # A stored eval_size is the share that a number of rows stood for.
        data = stored.data.model_copy(update={"eval_size": config.data.eval_size})
        settings = identity.changed_settings(stored.model_copy(update={"data": data}), config)
        changes += [change.removesuffix(".") for change in settings]
    return changes


def _digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())
