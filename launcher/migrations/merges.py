"""Merged models from before manifests. Their report has the size of each file but the card."""

import filecmp
import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from launcher.artifacts.damage import CARD
from launcher.config.merge import MergeConfig
from launcher.manifest import Survey
from launcher.migrations import unlisted

_CARD = re.compile(
    r"---\nlibrary_name: transformers\n(base_model: .*\n)?---\n\n# Merged model\n\n"
    r"A base model with its adapter merged in by launcher \S+ The base's licence applies\.\n\n"
    r"(- (\d+ of \d+ tensors|Stored in|Input and output embeddings|(Not c|C)hecked:) .*\n)+\n"
    r"(?P<fence>`{3,})yaml\nbase:\n(?s:.*)\nmerge:\n(  \w+: .*\n)+(?P=fence)\n"
)


def survey(report: Path, sizes: dict[str, int], fingerprint: str) -> Survey:
    card = report.with_name(CARD)
    own = {path.name: path.stat().st_size for path in (card, report) if path.is_file()}
    found = unlisted.survey(report.parent, sizes | own, report)
    if card.is_file() and not _CARD.fullmatch(card.read_text("utf-8", "replace")):
        found.changed = sorted({*found.changed, CARD})
    found.about = {"fingerprint": fingerprint}
    return found


def has_copies(found: Survey, copies: dict[str, Path], left_behind: Iterable[str]) -> bool:
    """Its fingerprint left out most of the files that are copied, so those are compared."""
    # A stray file that it copied is not restored, so the folder cannot become whole again.
    if set(found.missing) & set(left_behind):
        return False
    untouched = (name for name in copies if name not in (*found.missing, *found.changed))
    return all(
        name in found.sizes and filecmp.cmp(copies[name], found.folder / name, shallow=False)
        for name in untouched
    )


def backdate(restored: list[Path], report: Path) -> None:
    """A file that is newer than the report would pass for an edited one."""
    for path in restored:
        os.utime(path, ns=(report.stat().st_mtime_ns,) * 2)


def fingerprint(
    base: str, options: MergeConfig, adapters: Iterable[tuple[float, Path, Path]]
) -> str:
    """Each adapter is its weight, its config file and its weights file."""
    settings = options.model_dump(include={"dtype", "format", "max_shard_size"})
    digest = hashlib.sha256(json.dumps([base, settings]).encode())
    for weight, config, weights in adapters:
        digest.update(repr(weight).encode())
        beside = weights.parent.iterdir()
        others = (path for path in beside if path.suffix in (".json", ".jinja") and path.is_file())
        for path in [config, weights, *sorted(others)]:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
