"""Metrics from a command of the user's."""

import json
import math
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher import shell
from launcher.cluster import environment
from launcher.config.series import Command
from launcher.data import formats, rows
from launcher.errors import RunError
from launcher.evaluation.results import Role
from launcher.evaluation.subjects import Subject


def write_rows(path: Path, subject: Subject, wanted: list[int]) -> None:
    """The held-out rows as JSON Lines, for a split by hash exists as no file."""
    hashes, files = set(wanted), subject.plan.data.files
    sources = [file for file in files if file.side == "eval"] or files
    with path.open("w", encoding="utf-8", errors="backslashreplace") as output:
        for file in sources if hashes else []:
            for content, record in rows.hashed(subject.config, file):
                if content in hashes:
                    output.write(formats.dumps(record.value) + "\n")


def measure(command: Command, role: Role, subject: Subject, held_out: Path) -> dict[str, float]:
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
    if bad := [name for name, value in metrics.items() if not math.isfinite(value)]:
        raise RunError(f'evaluate.command: "{bad[0]}" of the {role} model is not finite.')
    return metrics


def _last_object(output: str) -> dict[str, Any]:
    """Tools chatter before their result, which starts at the start of a line."""
    try:
        found: dict[str, Any] = json.loads(output[f"\n{output}".rindex("\n{") :])
    except ValueError:
        return {}
    return found


def _numbers(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield prefix + name, float(value)
