"""Reading a run's logs, which may be long and still growing."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from launcher.runs.folder import RunFolder


def last_lines(path: Path, start: int = 0) -> list[str]:
    """The whole lines among the last 256 kB that come after the byte `start`."""
    if not path.is_file():
        return []
    with path.open("rb") as file:
        offset = file.seek(max(start, file.seek(0, os.SEEK_END) - 256_000))
        lines = file.read().decode(errors="replace").splitlines()
    return lines[1:] if offset > start else lines


def files(run: RunFolder, ranks: Iterable[int] | None) -> list[Path]:
    """The logs of these ranks, or of all, with those of the stages, in the order of the work."""
    wanted: list[int | str] = ["*"] if ranks is None else [*ranks, "all"]
    attempts = sorted(
        (path for who in wanted for path in run.logs.glob(run.rank_log("*", who).name)),
        key=lambda path: [int(number) for number in re.findall(r"\d+", path.name)],
    )
    ordered = list(map(run.stage_log, run.submission().known_stages))
    place = ordered.index(run.stage_log("train"))
    ordered[place:place] = attempts
    return [path for path in ordered if path.is_file()]
