"""Writing a first config."""

import os
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from launcher import forked, imports
from launcher.config.task_types import BUILT_IN
from launcher.errors import InputError, did_you_mean
from launcher.starter import writing
from launcher.starter.draft import Draft
from launcher.starter.slurm_section import slurm_lines


@dataclass(frozen=True)
class WrittenConfig:
    path: Path
    text: str
    draft: Draft

    @property
    def todo(self) -> list[str]:
        return [f"{line.key}: {line.todo}" for line in self.draft.lines if line.todo]

    def public(self) -> dict[str, Any]:
        return {
            "output": self.path,
            "settings": {line.key: line.value for line in self.draft.lines if not line.off},
            "todo": self.todo,
            "keys": [vars(fate) for fate in self.draft.fates],
            "notes": self.draft.notes,
        }


def init(
    data: str | None,
    model: str | None,
    source: Path | None,
    gpus: int | None,
    output: Path,
    task: str | None = None,
) -> WrittenConfig:
    """From `data` and `model`, or from the `source` that is another trainer's config."""
    if source and (data or model or task):
        raise InputError("--from: takes the data and the model from its file. Give it alone.")
    if not source and not (data and model):
        raise InputError(
            "Give the data and a model, as in `init rows.jsonl --model Qwen/Qwen3-0.6B`, or "
            "another trainer's config, as in `init --from axolotl.yml`."
        )
    if task and task not in BUILT_IN:
        raise InputError(
            f"--task: must be one of {', '.join(BUILT_IN)}.{did_you_mean(task, BUILT_IN)}"
        )
    if gpus is not None and gpus < 1:
        raise InputError("--gpus: must be at least 1.")
    output = Path(os.path.expanduser(output)).absolute()  # noqa: PTH111
    writing.require_free(output)
    if source:
        from launcher.starter.peers import imported

        draft = imported(source, gpus, output.parent.resolve())
    else:
        assert data and model
        draft = forked.call(partial(_from_data, data, model, output, task), "reading the data")
    if not any(line.key.startswith("slurm.") for line in draft.lines):
        draft.lines += slurm_lines(gpus)
    text = writing.render(draft)
    writing.write_new(output, text)
    return WrittenConfig(output, text, draft)


def _from_data(data: str, model: str, output: Path, task: str | None) -> Draft:
    """In a child process, where transformers loads a tokenizer without importing torch."""
    if not {"torch", "transformers"} & sys.modules.keys():
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    with imports.quickly():
        from launcher.starter import from_data

    try:
        return from_data.draft(data, model, output, task)
    except InputError as error:
        raise InputError(*(one.removeprefix("data.train: ") for one in error.problems)) from None
