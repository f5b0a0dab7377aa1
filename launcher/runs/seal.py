"""A report is one file, so its last line is its manifest: the checksum of all before it."""

import hashlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from launcher import atomic
from launcher.errors import InputError
from launcher.migrations import reports
from launcher.privacy import Readers

_LARGEST = 2**26


def write(target: Path, page: str, quoted: Sequence[Path] = ()) -> Path | None:
    """Returns where an earlier page was put, if it may have been edited.

    The page is no more readable than the `quoted` files.
    """
    require_free(target)
    target, content, kept = target.resolve(), page.encode() + b"\n", None
    earlier = _content(target)
    if earlier and not is_ours(target) and not reports.says_the_same(earlier, content):
        places = (target.with_stem(f"{target.stem}.earlier-{n}") for n in itertools.count(1))
        kept = target.rename(next(place for place in places if not os.path.lexists(place)))
    atomic.write_bytes(target, content + _seal(content), Readers.of(quoted, target))
    return kept


def require_free(target: Path) -> None:
    if target.is_dir():
        raise InputError(f"--output: {target} is a folder. Name the file to write.")
    content = _content(target)
    if target.exists() and not (content == b"" or is_ours(target) or reports.is_page(content)):
        raise InputError(
            f"{target} is not a report as `report` wrote it, so it is not overwritten. Move it, or "
            "name another file with --output."
        )


def is_ours(path: Path) -> bool:
    """Whether it is a report that nobody has changed."""
    content, length = _content(path) or b"", len(_seal(b""))
    return content[-length:] == _seal(content[:-length])


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() and path.stat().st_size < _LARGEST else None


def _seal(content: bytes) -> bytes:
    return f"<!-- launcher report, sha256 {hashlib.sha256(content).hexdigest()} -->\n".encode()
