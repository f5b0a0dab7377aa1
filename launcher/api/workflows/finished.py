"""What the commands on a trained model share: finding it, its config, and where they work."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from launcher import install
from launcher.config.layers import Override, as_argument
from launcher.config.loading import load
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs.folder import RunFolder, checkpoint_at
from launcher.runs.sweep import SweepFolder
from launcher.series.folder import Series
from launcher.stages.settings import as_begun, with_all_plugins

_MAY_HOLD_SECRETS = re.compile(
    r"\s*(retrain|merge|slurm\s*=|slurm\.env|slurm\.side_jobs.*env)", re.DOTALL
)


def in_use(path: Path) -> tuple[RunFolder, int | None]:
    """The run, and the step of a checkpoint. A series stands for its current model, and a sweep
    for its winner."""
    if found := checkpoint_at(path := path.expanduser()):
        return found
    series, sweep = Series(path.resolve()), SweepFolder(path.resolve())
    if series.exists():
        if not (name := series.current()):
            raise InputError(f"The series {path} has no current model. Name one of its runs.")
        return RunFolder.open(series.run(name).path), None
    if sweep.exists() and (winner := sweep.winner()):
        return winner, None
    around = RunFolder(path.absolute().parent.resolve())
    if (
        path.name in (around.adapter.name, around.merged.name, around.model.name)
        and around.exists()
    ):
        return around, None
    return RunFolder.open(path.resolve()), None


def result_in_use(path: Path) -> RunFolder:
    run, step = in_use(path)
    if step is not None:
        raise InputError(
            f"{path} is a checkpoint, and only a run's result is checked and described. `finish` "
            "the run, or `merge` the checkpoint."
        )
    return run


def config_of(run: RunFolder, overrides: Sequence[Override]) -> Config:
    """The folder may be anybody's, so it cannot vouch for a model's code. No gate is passed."""
    own = ["model.trust_remote_code=false", "retrain.gate=null", "retrain.gate={}"]
    loaded = load(run.submitted_file, [*own, *overrides], stored=run.config())
    return run.relocated(as_begun(with_all_plugins(loaded), run).config)


def require_trust(run: RunFolder, asked: Config) -> None:
    if run.config().model.trust_remote_code and not asked.model.trust_remote_code:
        folders = run.plan().model.path, run.merged, run.model
        files = (path for folder in folders for path in folder.glob("*config.json"))
        if any(b'"auto_map"' in path.read_bytes() for path in files):
            raise InputError(
                f"The model of {run.path} runs its own Python code. If you trust that code, add "
                "model.trust_remote_code=true to this command."
            )


def require_prompts_as_trained(run: RunFolder, asked: Config) -> None:
    """These keys are part of the saved template, so an override would be passed over."""
    own = run.config().data
    for key in ("template", "template_options", "system_prompt"):
        if getattr(asked.data, key) != getattr(own, key):
            raise InputError(
                f"data.{key}: a model is asked as it was trained, so this cannot change. A row may "
                'bring its own "system" or "chat_template_kwargs", and `chat` has --system.'
            )


def needs_a_job(config: Config) -> bool:
    """The small install queues a job from an allocation too. That job itself must not."""
    lacks_libraries = install.missing() and "SUBMITIT_FOLDER" not in os.environ
    return bool(config.slurm and ("SLURM_JOB_ID" not in os.environ or lacks_libraries))


def as_arguments(overrides: Sequence[Override]) -> list[str]:
    """They are stored with a job. The environment, with its secrets, is handed over."""
    return [one for one in map(as_argument, overrides) if not _MAY_HOLD_SECRETS.match(one)]
