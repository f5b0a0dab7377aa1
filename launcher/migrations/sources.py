"""Runs whose files were chosen by the launcher's own rules, before `datasets` chose them."""

import glob
from collections.abc import Iterator
from pathlib import Path

from launcher.config.data import DataConfig, Source


def is_unchanged(stored: DataConfig, number: int, source: Source) -> bool:
    """Whether the run's source of that number asked for the same files."""
    before = [*stored.sources("train"), *stored.sources("eval")][number : number + 1]
    chooses = {"path", "split", "subset", "revision"}
    return [one.model_dump(include=chooses) for one in before] == [
        source.model_dump(include=chooses)
    ]


def newer_files(source: Source, plan: Path, known: list[Path]) -> Iterator[str]:
    """Those that the source may have gained since that plan was written, by their names in it."""
    named, run = Path(source.path), plan.parent.parent
    root = next((one for one in (named, *named.parents) if one.is_dir()), None)
    if root and named.is_absolute() and not named.is_file():
        pattern = "**/*" if root == named else str(named.relative_to(root))
        for name in glob.glob(pattern, root_dir=root, recursive=True):  # noqa: PTH207
            path = root / name
            is_other = path.is_file() and path not in known and not path.is_relative_to(run)
            if is_other and path.stat().st_mtime > plan.stat().st_mtime:
                yield name
