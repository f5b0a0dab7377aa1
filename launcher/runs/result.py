"""Whether the adapters and the model in a run's folder are still as training wrote them."""

from contextlib import suppress
from pathlib import Path

from launcher import manifest
from launcher.artifacts.damage import first_damage
from launcher.errors import InputError
from launcher.manifest import Survey
from launcher.migrations import results as earlier
from launcher.runs import checksums, delivery
from launcher.runs.folder import RunFolder


def survey(run: RunFolder) -> Survey:
    written = manifest.read(run.result)
    if written and written.kind == run.result.name:
        return manifest.survey(run.result, written)
    plan = run.stored_plan()
    found = earlier.survey(run.result, plan.data.cache if plan else None)
    if run.result == run.adapter and _is_from_no_checkpoint(run):
        found.changed.append(checksums.WEIGHTS)
    return found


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


def _is_from_no_checkpoint(run: RunFolder) -> bool:
    """The adapter's weights are a copy of the last round's, or the last or best checkpoint's."""
    weights = run.adapter / checksums.WEIGHTS
    with suppress(InputError, OSError, ValueError, KeyError, TypeError):
        config = run.config()
        if config.federated:
            return checksums.agree(run.rounds.adapter(config.federated.rounds), weights) is False
        if not (made := run.read(delivery.RECORD, delivery.Delivery) or delivery.from_metrics(run)):
            return False
        step = made.step
        # Had that checkpoint been damaged, another would have taken its place.
        steps = [step, *(other for other in run.checkpoint_steps() if other != step)]
        verdicts = (checksums.agree(run.checkpoints / f"step-{one}", weights) for one in steps)
        return next(verdicts) is False and not any(verdicts)
    return False
