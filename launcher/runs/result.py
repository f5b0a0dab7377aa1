"""Whether the adapters and the model in a run's folder are still as training wrote them."""

from pathlib import Path

from launcher import manifest
from launcher.damage import first_damage
from launcher.errors import InputError
from launcher.manifest import Survey
from launcher.migrations import results as earlier
from launcher.runs import checksums
from launcher.runs.folder import RunFolder


def survey(run: RunFolder) -> Survey:
    written = manifest.read(run.result)
    if written and written.kind == run.result.name:
        return manifest.survey(run.result, written)
    return earlier.survey(run)


def damage(run: RunFolder) -> str | None:
    """Which file of the run's result is wrong, and how. Edited settings are no damage."""
    return first_damage(survey(run))


def require_whole(run: RunFolder, weights: bool = True) -> None:
    if problem := first_damage(survey(run), weights):
        raise InputError(
            f"{problem}. Restore it, or move {run.result} away and submit the run again, which "
            "writes it anew from its checkpoints."
        )


def require_whole_part(run: RunFolder, folder: Path) -> None:
    """The same for a checkpoint, a round or a client, which borrow the result's tokenizer."""
    if checksums.agree(folder) is False:
        raise InputError(
            f"{folder / checksums.WEIGHTS} no longer holds the weights that were written. "
            "Restore it, or name another checkpoint."
        )
    if run.adapter.is_dir():
        require_whole(run, weights=False)
