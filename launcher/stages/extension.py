"""`submit --extend`: letting a run go on from its last checkpoint, with another length."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.config.loading import Loaded
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.merging import inputs
from launcher.runs import checksums, delivery, identity, length
from launcher.runs.folder import RunFolder
from launcher.runs.length import Extension
from launcher.series.folder import Series
from launcher.training import checkpoint_files

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport

_ENDINGS = ("train.early_stopping", "train.keep_best", "train.eval_steps", "train.evals_per_epoch")


def length_keys(config: Config) -> tuple[str, ...]:
    return ("federated.rounds",) if config.federated else ("train.steps", "train.epochs")


def may_change(config: Config) -> tuple[str, ...]:
    """They decide where training ends and which step is delivered, but not what a step is."""
    return (*length_keys(config), *(() if config.federated else _ENDINGS))


@dataclass(frozen=True)
class Extending(Loaded):
    """A config that was given with `--extend`."""


def asked_for(loaded: Loaded, restart: bool) -> Extending:
    run = RunFolder(loaded.config.output)
    if restart:
        raise InputError("--extend goes on with the run that --restart sets aside. Give one.")
    if not (run.exists() or Series(run.path).exists()):
        raise InputError(
            f"{loaded.place('output')}: output: {run.path} holds no run to extend. Name the "
            "folder of one, or leave out --extend."
        )
    require_own_length(run, "--extend")
    return Extending(**vars(loaded))


def require_own_length(run: RunFolder, what: str) -> None:
    """Refuse the runs whose length is not theirs alone to change."""
    if Series(run.path).exists() or Series.of(RunFolder(run.path.resolve())):
        raise InputError(
            f"{what}: {run.path} belongs to a series, whose gate judges each model as its config "
            "trains it. Change the length in the config, and `retrain`."
        )


def key_of(change: str) -> str:
    return change.partition(":")[0]


def begins(run: RunFolder, loaded: Loaded) -> bool:
    """If not, the submission is an ordinary one. So the same command can be given again."""
    if not isinstance(loaded, Extending):
        return False
    changes = identity.changed_settings(run.config(), loaded.config)
    if any(key_of(change) in may_change(loaded.config) for change in changes):
        return True
    made = None if length.is_extending(run) else delivery.read(run)
    if made and not made.ended_by:
        return False
    return length.is_finishing(run) or bool(made and not length.extension(run))


def require_checkpoints(run: RunFolder, loaded: Loaded) -> None:
    made = delivery.read(run)
    last = max(run.saved_step(), made.last_step if made else 0)
    if not (last or run.result.exists()):
        raise InputError(
            f"--extend: {run.path} has no checkpoint to go on from. Leave out --extend, and it "
            "trains from the start with the new length."
        )
    if loaded.config.federated:
        if not run.rounds.finished():
            raise InputError(
                f"--extend: {run.rounds.path} was deleted. Restore it, or start a new run from the "
                "result with adapter.init_from."
            )
        return
    if not _is_there(run, last):
        raise InputError(
            f"--extend: {checkpoint_files.folder_of(run, last)} was cleaned or deleted, and with "
            "it the optimizer's state. Restore it, or start a new run from the result with "
            f"{'model.name' if loaded.config.full else 'adapter.init_from'}."
        )
    best = delivery.best_step(run, last) if loaded.config.train.keep_best else None
    if best and not _is_there(run, best):
        raise InputError(
            f"--extend: {checkpoint_files.folder_of(run, best)} was cleaned or deleted, and its "
            "step may stay the best. Restore it, or add train.keep_best=false."
        )


def require_more_steps(run: RunFolder, loaded: Loaded, report: "CheckReport") -> None:
    if federated := loaded.config.federated:
        if federated.rounds <= (rounds := len(run.rounds.finished()) - 1):
            raise InputError(
                f"{loaded.place('federated.rounds')}: federated.rounds: the run has done {rounds}, "
                "and --extend needs more than that."
            )
        return
    train, done = loaded.config.train, run.saved_step()
    key = "train.steps" if train.steps else "train.epochs"
    if report.steps <= done and (train.steps or report.data.exact):
        raise InputError(
            f"{loaded.place(key)}: {key}: gives {report.steps} steps, and the run has done {done}. "
            "--extend needs more than that. To end a run where it is, use `finish`."
        )


def begin(run: RunFolder) -> None:
    """Before the new config is stored, or a kill would leave a longer run that counts as done."""
    if made := delivery.read(run):
        run.write(delivery.RECORD, made)  # A run of an earlier release has none.
    earlier = {*length.earlier_weights(run), inputs.result_fingerprint(run)}
    extension = Extension(from_step=run.saved_step(), earlier_weights=sorted(filter(None, earlier)))
    length.store_extension(run, extension)
    length.withdraw_finish(run)


def _is_there(run: RunFolder, step: int) -> bool:
    """Its checksums are left to the job, as reading a large one takes minutes."""
    folder = checkpoint_files.folder_of(run, step)
    listed = checksums.of_checkpoint(folder)
    return bool(listed) and all((folder / name).is_file() for name in listed)
