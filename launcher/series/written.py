"""Which of the files in a run's folder the launcher wrote, besides its models."""

import hashlib
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import get_args

from launcher import atomic, leases, manifest
from launcher.config.trackers import Tracker
from launcher.evaluation.results import OF_RESULT
from launcher.migrations import rounds
from launcher.runs import checksums, seal
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan
from launcher.series.folder import COPY

_LOGGERS = "|".join(("STAGE", *get_args(Tracker)))
_RECORDS = (
    f"{_LOGGERS}|{'|'.join(OF_RESULT)}|{COPY}"
    "|config|plan|plugins|submission|setup|federation|stock|warnings|ending|delivery"
    "|mining|mining-fault|queries|exhibits"
    r"|evaluation-of-(step-\d+|rounds-\d+-(adapter|clients-[^/]+))"
)
_LISTED = ("rounds/", "fedit/", "mined/", "data/tokens/")
"""Where the folders with a manifest of their own lie."""
_NAMES = "|".join(
    (
        rf"metrics\.jsonl|(\.merged\.lock|export/\.[\w-]+\.lock|\.locks/(submitting|working))({leases.FILE})?",
        rf"state/(\.spare/)?({_RECORDS})\.json",
        r"state/(cancelled|\.reserve|start-[0-9a-f]{16}\.bin|attempts/\d+/[a-z]+-\d+\.json)",
        rf"logs/(asked/|merge/)?({_LOGGERS}|train\.attempt-\d+\.rank-(\d+|all))\.log",
        r"logs/(asked/|merge/)?submitit/(\d+(_\d+)?_[a-z]+\.(pkl|sh|out|err)"
        r"|[0-9a-f]{32}\.pkl)",
        r"tensorboard/events\.out\.tfevents\.\d+\.([0-9a-f]{8}|.+\.\d+\.\d+)",
        rf"data/tokens/[0-9a-f]{{32}}(-\d+)?\.lock({leases.FILE})?",
        r"checkpoints/round-\d+-[0-9a-f]{8}/[^/]+/metrics\.jsonl",
        r"checkpoints/mining-[0-9a-f]{32}/[\w -]+\.pt",
        r"rounds/\d+/round\.json|fedit/adapter_config\.json",
    )
)
"""A pattern in which STAGE stands for the name of any stage."""


def files(run: RunFolder) -> list[str]:
    """In the order to delete them in: a record comes after the files that it tells of."""
    names = list(manifest.names(run.path))
    stages = "|".join(map(re.escape, run.submission().known_stages))
    ours = re.compile(_NAMES.replace("STAGE", stages))
    known = [name for name in names if ours.fullmatch(name) or _is_leftover(name)]
    own = [*_listed(run, names), *_snapshot(run), *_checkpoints(run, names)]
    if seal.is_ours(run.path / "report.html"):
        own.append("report.html")
    if run.read("plan", Plan) and not run.config_is_edited():
        own.append(run.config_file.name)
    return own + sorted(known, key=lambda name: (name.startswith("state/"), "plan" in name))


def checkpoint_files(run: RunFolder) -> list[str]:
    """Those of `files` that are in checkpoints. Each record follows the files that it lists."""
    folder = run.checkpoints
    names = [f"{folder.name}/{name}" for name in manifest.names(folder)]
    return [*_checkpoints(run, names), *filter(re.compile(_NAMES).fullmatch, names)]


def links(run: RunFolder) -> list[Path]:
    """submitit leaves one to each batch script."""
    found = run.logs.glob("**/submitit/.submission_file_*.sh") if not run.logs.is_symlink() else []
    return [one for one in found if one.is_symlink() and one.readlink().match("*_submission.sh")]


def _is_leftover(name: str) -> bool:
    return any(fnmatchcase(part, atomic.PARTIAL) for part in Path(name).parts)


def _listed(run: RunFolder, names: list[str]) -> Iterator[str]:
    from launcher.migrations import tokens  # It needs numpy, unlike an idle `retrain`.

    inside = [Path(name) for name in names if name.startswith(_LISTED)]
    listed = set()
    for place in {path.parent for path in inside if path.name in (manifest.NAME, "cache.json")}:
        if written := manifest.read(run.path / place) or tokens.adopt(run.path / place):
            listed.add(place)
            own = [*manifest.survey(run.path / place, written).untouched, manifest.NAME]
            yield from (str(place / name) for name in own)
    if run.read("plan", Plan):
        unlisted = (str(path) for path in inside if listed.isdisjoint(path.parents))
        yield from filter(rounds.FILES.fullmatch, unlisted)


def _snapshot(run: RunFolder) -> Iterator[str]:
    plan = run.read("plan", Plan)
    for file in plan.data.inputs if plan else []:
        # The plan names the place where the series was at the time.
        place = re.search(rf".*/{re.escape(run.path.name)}/(data/source-\d+/.+)", str(file.path))
        copy = run.path / place[1] if place else None
        if place and copy and copy.is_file() and manifest.digest(copy) == file.fingerprint:
            yield place[1]


def _checkpoints(run: RunFolder, names: list[str]) -> Iterator[str]:
    for record in map(Path, names):
        if record.parts[0] == run.checkpoints.name and record.name == checksums.CHECKPOINT_RECORD:
            listed = checksums.of_checkpoint(run.path / record.parent)
            if listed and manifest.are_inside(listed):
                own = {record.parent / name: checksum for name, checksum in listed.items()}
                yield from (str(one) for one in own if _is_unedited(run.path / one, own[one]))
                yield str(record)


def _is_unedited(path: Path, sha256: str) -> bool:
    """Reading all of a large model's optimizer state, only to delete it, would take hours."""
    return path.is_file() and (
        path.stat().st_size > manifest.ALWAYS_HASHED
        or hashlib.sha256(path.read_bytes()).hexdigest() == sha256
    )
