"""Whether today's data lacks many of the rows that an earlier run had."""

from collections import Counter

from launcher.cluster import prefix
from launcher.config.schema import Config
from launcher.data import rows
from launcher.retrain.snapshot import FilePrefix
from launcher.runs.folder import RunFolder
from launcher.runs.plan import PinnedFile


@prefix.through
def too_many(config: Config, parts: list[FilePrefix], run: RunFolder) -> str | None:
    """A sentence on the split that has lost more than `retrain.max_lost_share`."""
    plan, most = run.stored_plan(), config.retrain.max_lost_share
    for split in ("train", "eval") if plan and most < 1 else ():
        assert plan
        then = [file for file in plan.data.files if file.side == split]
        now = [part for part in parts if part.file.side == split]
        if not now or all(_goes_on(file, now) for file in then):
            continue
        if all(file.path.is_file() and file.path.stat().st_size == file.size for file in then):
            lost, total = _counted(run.config(), then, config, now)
            unit = "rows"
        else:  # The snapshot is gone, but its sizes are known.
            total = sum(file.used for file in then)
            lost, unit = total - sum(part.file.used for part in now), "bytes"
        if lost > most * total:
            return (
                f"data.{split} has lost {lost:,} of the {total:,} {unit} that {run.path.name} had"
            )
    return None


def _goes_on(file: PinnedFile, parts: list[FilePrefix]) -> bool:
    """Whether one of today's files starts with all of it, which spares reading their rows."""
    alike = [part for part in parts if part.file.rows == file.rows and part.file.size >= file.size]
    return any(part.file.fingerprint == file.fingerprint for part in alike) or any(
        FilePrefix(part.file, file.size).fingerprint() == file.fingerprint
        for part in alike
        if part.file.path.name == file.path.name
    )


def _counted(
    before: Config, then: list[PinnedFile], config: Config, now: list[FilePrefix]
) -> tuple[int, int]:
    """By prompt, so that corrected answers are no loss. Bad rows are for the checks to name."""
    had = Counter(prompt for file in then for prompt in rows.prompts(before, file))
    has = Counter(prompt for part in now for prompt in rows.prompts(config, part.file))
    bad = has[None] - sum(part.length < part.file.size for part in now)
    return 0 if bad > 0 else (had - has).total(), had.total()
