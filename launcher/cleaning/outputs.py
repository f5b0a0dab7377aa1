"""A run's checkpoints and its merged model: whether each can go, and deleting it."""

from contextlib import suppress
from pathlib import Path

from launcher import atomic, manifest
from launcher.cleaning.items import Kind, Removable, size
from launcher.cleaning.needs import Needs
from launcher.errors import InputError, RunError
from launcher.merging import inputs, output, report, stage
from launcher.runs.folder import RunFolder
from launcher.series import written
from launcher.training.leftovers import clear_partials

_LINK = "it is a link"
_NOT_OURS = "the launcher did not write it"


def look(run: RunFolder, kind: Kind, needs: Needs, held: str | None) -> Removable | None:
    """`held` is why all of the run stays."""
    if kind == "checkpoints":
        return _checkpoints(run, needs, held) if run.checkpoints.is_dir() else None
    if run.merged.is_dir():
        kept = held or _why_merged_stays(run, needs)
        return Removable(kind=kind, path=run.merged, bytes=size(run.merged), kept=kept)
    if left := atomic.leftovers(run.merged):
        return Removable(kind=kind, path=run.merged, bytes=sum(map(size, left)), kept=held)
    return None


def delete(run: RunFolder, kind: Kind) -> None:
    if kind == "checkpoints":
        clear_partials(run.checkpoints)
        manifest.remove(run.checkpoints, _checkpoint_files(run))
        return
    with output.place(run.merged).claimed():  # It also clears what a killed `clean` has left.
        if (found := report.survey(run.merged)).sizes and not (found.foreign or found.changed):
            # Half a model under its own name would make the run a failed one.
            leaving = run.merged.rename(atomic.partial_path(run.merged))
            atomic.sync(run.path)
            manifest.remove(leaving, found.untouched)


def _checkpoints(run: RunFolder, needs: Needs, held: str | None) -> Removable:
    folder = run.checkpoints
    kept = held or needs.of_folder(folder) or (_LINK if folder.is_symlink() else None)
    if not kept and run.record("train").state == "completed" and not run.result.is_dir():
        kept = f"{run.result.name}/ is gone, and can be written again only from them"
    own = [] if kept else _checkpoint_files(run)
    if not (own or kept):
        kept = _NOT_OURS
    return Removable(kind="checkpoints", path=folder, bytes=size(folder, own or None), kept=kept)


def _checkpoint_files(run: RunFolder) -> list[str]:
    """The oldest checkpoint's first, so that a kill leaves the one that is worth most."""
    names = [Path(name).relative_to("checkpoints") for name in written.checkpoint_files(run)]
    return [str(name) for name in sorted(names, key=lambda n: (len(n.parts[0]), n.parts[0]))]


def _why_merged_stays(run: RunFolder, needs: Needs) -> str | None:
    if run.merged.is_symlink():
        return _LINK
    if reason := needs.of_folder(run.merged):
        return reason
    found, made = report.survey(run.merged), report.read(run.merged)
    if not (found.sizes and made):
        return _NOT_OURS
    if yours := [*found.foreign, *found.changed]:
        return f"it holds files that were added or changed: {inputs.some(yours)}"
    if not run.adapter.is_dir():
        return "it is the only copy of the result"
    if not stage.is_of_result(run):
        return "it is not a merge of just this run's adapter and base"
    return None if _has_base(run) else "its base is gone or has changed, so it cannot be made again"


def _has_base(run: RunFolder) -> bool:
    with suppress(InputError, RunError, OSError):
        return inputs.pinned_base(run).path.is_dir()
    return False
