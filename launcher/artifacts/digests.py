"""All the content of a model's large files, which its fingerprint only samples."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import xxhash

from launcher import atomic, manifest
from launcher.artifacts import files
from launcher.config.locations import default_cache

QUICK = 2**29
"""Up to this many bytes are read without asking whether there is time."""


def large_files(folder: Path, names: list[str]) -> list[Path]:
    return [folder / name for name in names if (folder / name).stat().st_size > files.HASHED_WHOLE]


def stamp(paths: list[Path]) -> str:
    """It changes with every write, since no program can set a file's ctime."""
    found = ((path.name, path.stat()) for path in paths)
    facts = [(name, now.st_size, now.st_mtime_ns, now.st_ctime_ns) for name, now in found]
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())


def digest(paths: list[Path], patient: bool) -> str | None:
    """Taken once for each stamp. If that is still to do and slow, only for a `patient` caller."""
    before = stamp(paths)
    memo = default_cache() / ".weights" / before
    with suppress(OSError, ValueError):
        known, _, seal = memo.read_text(encoding="ascii").partition(" ")
        if seal == _hash(known):
            return known
    if not patient and sum(path.stat().st_size for path in paths) > QUICK:
        return None
    with ThreadPoolExecutor(4) as pool:
        known = _hash(" ".join(pool.map(manifest.digest, paths)))
    with suppress(OSError):  # A node may have no home to write to.
        if stamp(paths) == before:
            atomic.write_text(memo, f"{known} {_hash(known)}")
    return known


def _hash(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())
