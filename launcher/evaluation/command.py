"""Metrics from a command of the user's."""

import json
import math
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from launcher import shell
from launcher.cluster import environment
from launcher.config.schema import Config
from launcher.config.series import Command
from launcher.data import formats, rows
from launcher.errors import RunError
from launcher.evaluation.paired import by_prompt
from launcher.evaluation.results import Role, Scores
from launcher.evaluation.subjects import Subject
from launcher.runs.plan import PinnedData

_Figure = float | list[float]


def write_rows(path: Path, config: Config, data: PinnedData, wanted: list[int]) -> list[int]:
    """The held-out rows as JSON Lines, for a split exists as no file. Returns their prompts."""
    hashes, prompts = set(wanted), []
    sources = [file for file in data.files if file.side == "eval"] or data.files
    with path.open("w", encoding="utf-8", errors="backslashreplace") as output:
        for file in sources if hashes else []:
            for content, prompt, record in rows.hashed(config, file):
                if content in hashes:
                    output.write(formats.dumps(record.value) + "\n")
                    prompts.append(prompt)
    return prompts


def measure(
    command: Command, role: Role, subject: Subject, held_out: Path, prompts: list[int], into: Scores
) -> None:
    """A list of numbers is one for each row, and the metric is their mean."""
    for name, value in _run(command, role, subject, held_out).items():
        into.by_prompt.pop(name, None)
        into.metrics[name] = fmean(value) if isinstance(value, list) else value
        if isinstance(value, list):
            keys = prompts if len(prompts) == len(value) else range(len(value))
            into.by_prompt[name] = by_prompt(keys, value, [1] * len(value))


def _run(command: Command, role: Role, subject: Subject, held_out: Path) -> dict[str, _Figure]:
    adapter = None if subject.whole else subject.plan.init_from
    variables = {
        "LAUNCHER_ROLE": role,
        "LAUNCHER_MODEL": str(subject.whole or subject.plan.model.path),
        "LAUNCHER_ADAPTER": str(adapter.path) if adapter else "",
        "LAUNCHER_ROWS": str(held_out),
    }
    print(f"running evaluate.command on the {role} model", flush=True)
    done = subprocess.run(
        shell.strictly(command.run),
        cwd=command.folder,
        env=environment.for_ranks() | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=sys.stdout,
        encoding="utf-8-sig",
        errors="replace",
    )
    print(done.stdout, end="", flush=True)
    if done.returncode:
        raise RunError(f"evaluate.command: exited with {done.returncode} on the {role} model.")
    metrics = dict(_numbers(_last_object(done.stdout)))
    if not metrics:
        raise RunError(
            f"evaluate.command: its output on the {role} model does not end with a JSON object of "
            'numbers, such as {"accuracy": 0.8}.'
        )
    if bad := [name for name, value in metrics.items() if not _is_finite(value)]:
        raise RunError(f'evaluate.command: "{bad[0]}" of the {role} model is not finite.')
    return metrics


def _last_object(output: str) -> dict[str, Any]:
    """Tools chatter before their result, which starts at the start of a line."""
    try:
        found: dict[str, Any] = json.loads(output[f"\n{output}".rindex("\n{") :])
    except ValueError:
        return {}
    return found


def _numbers(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, _Figure]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif _is_number(value):
            yield prefix + name, float(value)
        elif isinstance(value, list) and value and all(map(_is_number, value)):
            yield prefix + name, list(map(float, value))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _is_finite(value: _Figure) -> bool:
    return all(map(math.isfinite, value if isinstance(value, list) else [value]))
