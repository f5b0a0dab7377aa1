"""`slurm.python`: the words that start Python where the large libraries are, as in an image.

Jobs start their work through these words. Before the queue, whatever needs those libraries goes
through them on the login node.
"""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from launcher import install
from launcher.cluster import environment, remote, scripts
from launcher.config.locations import default_cache
from launcher.config.schema import Config
from launcher.config.slurm import Resources, option_name, without_sizes
from launcher.errors import InputError
from launcher.forked import ending
from launcher.version import __version__

Result = TypeVar("Result")
Rest = ParamSpec("Rest")
Paths = Mapping[Path, str]
"""Each with the key or the words that name it in an error."""
Warn = Callable[[str], object]
Sights = dict[Path, tuple[Path, int]]
"""For each path, the nearest part of it that exists, and that one's inode."""

_IMAGE_OPTION = re.compile(r"container.*|environment|uenv.*|image|(singularity|apptainer)-.*")
_ALLOCATING = ("srun", "sbatch", "salloc", "sbcast")
_DEFAULT_CACHE = "data.cache (by default)"
_SHIELD = ["sh", "-c", 'trap "" TERM USR1 USR2; exec "$@"', "slurm.python"]
"""Slurm signals every process of a task. If a wrapper's shell died, it would end the whole step."""


class OutOfReach(InputError):
    """The job's Python cannot be started here, though a compute node may be able to."""


def is_own(resources: Resources | None) -> bool:
    """Whether jobs use this very interpreter."""
    return not resources or (
        resources.python_command == [sys.executable] and not _image_option(resources)
    )


def python(resources: Resources) -> list[str]:
    """What follows srun's options."""
    words = resources.python_command
    return words if words == [sys.executable] or _image_option(resources) else [*_SHIELD, *words]


def one_task(resources: Resources) -> list[str]:
    """Starts the job's Python once, beside whatever else runs in this allocation."""
    size = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--overlap"]
    own = scripts.srun_options(resources.model_copy(update={"srun": without_sizes(resources.srun)}))
    return ["srun", *size, "--export=ALL", *own, *python(resources)]


def paths_of(config: Config) -> Paths:
    """What the host and the job's Python must both see, as far as the config names it."""
    named = {"model.name": config.model.name, "adapter.init_from": config.adapter.init_from}
    pairs = [*named.items(), *config.task.other_models.items()]
    pairs.append(("data.template", config.data.template))
    for split in ("train", "eval", "corpus"):
        pairs += [(f"data.{split}", source.path) for source in config.data.sources(split)]
    local = {Path(name): key for key, name in pairs if name and name.startswith("/")}
    cache = config.data.cache
    local |= {cache: "data.cache"} if cache else {default_cache(): _DEFAULT_CACHE}
    return {config.output: "output", **local}


def call(
    resources: Resources | None,
    work: Callable[[], Result],
    what: str,
    paths: Paths,
    warn: Warn | None = None,
    *,
    here: Callable[[], Result] | None = None,
    in_allocation: bool = False,
) -> Result:
    """The result of `work` in the job's Python, which must see `paths` as this process does.

    Where that Python cannot be started but this install is whole, `here` or `work` runs here.
    """
    whole = not install.missing()
    if remote.is_far_side or not resources or is_own(resources):
        return (here or work)()
    if whole and (in_allocation or _image_option(resources) or _is_left_to_the_job(resources)):
        return (here or work)()
    try:
        return _enter(resources, work, what, paths, in_allocation)
    except OutOfReach as failure:
        if not whole:
            raise OutOfReach(
                f"{failure} If it works only on compute nodes, install the whole launcher here too "
                "(`pip install .`), or give this command on such a node."
            ) from None
        if warn:
            warn(
                f"{failure} So this install's libraries were used for the checks, and the job will "
                "fail unless that works on the compute nodes."
            )
    return (here or work)()


def through(
    function: Callable[Concatenate[Config, Rest], Result],
) -> Callable[Concatenate[Config, Rest], Result]:
    """Makes a function that reads a config's rows run where that config's libraries are."""

    @wraps(function)
    def wrapped(config: Config, /, *arguments: Rest.args, **options: Rest.kwargs) -> Result:
        return call(
            config.slurm,
            partial(wrapped, config, *arguments, **options),
            "reading the data",
            paths_of(config),
            here=partial(function, config, *arguments, **options),
        )

    return wrapped


def verify(resources: Resources, paths: Paths, warn: Warn) -> None:
    """Raise if a job could not start the launcher, or would not see `paths`."""
    if is_own(resources):
        install.require("The job", "Name a Python with the whole launcher in slurm.python.")
    elif not _image_option(resources):
        try:
            if not (_is_left_to_the_job(resources) and not install.missing()):
                _enter(resources, bool, "trying slurm.python", paths, in_allocation=False)
        except OutOfReach as failure:
            warn(f"{failure} The job will fail unless that works on the compute nodes.")


def sights(paths: Iterable[Path]) -> Sights:
    found = {}
    for path in paths:
        for part in (path, *path.parents):
            with suppress(OSError):
                found[path] = part, part.stat().st_ino
                break
    return found


def unseen(seen: Sights) -> list[tuple[Path, Path]]:
    """The paths that are not here what they were there, each with its part that differs.

    A folder of the same name is not enough: an image has its own /tmp, /opt and often /home.
    """
    now = sights(part for part, _ in seen.values())
    return [
        (path, part)
        for path, (part, inode) in seen.items()
        if part.parent != part and now[part] != (part, inode)
    ]


def _image_option(resources: Resources) -> str | None:
    """The option by which Slurm itself enters an image, as with pyxis."""
    given = [word.partition("=")[0] for word in scripts.srun_options(resources)]
    names = map(
        option_name, [*(word for word in given if word.startswith("--")), *resources.sbatch]
    )
    return next((f"--{name}" for name in names if _IMAGE_OPTION.fullmatch(name)), None)


def _is_left_to_the_job(resources: Resources) -> bool:
    """What one word means may depend on lines and options that were written for a job alone."""
    return not isinstance(resources.python, list) and bool(resources.setup or resources.srun)


def _enter(
    resources: Resources, work: Callable[[], Result], what: str, paths: Paths, in_allocation: bool
) -> Result:
    words = resources.python_command
    if Path(words[0]).name in _ALLOCATING:
        raise InputError(
            f"slurm.python: must not start with {words[0]}, since the launcher calls srun itself. "
            "Put its options under slurm.srun."
        )
    option = _image_option(resources)
    if in_allocation or (option and "SLURM_JOB_ID" in os.environ):
        command, variables = one_task(resources), environment.for_ranks()
    elif option:
        raise OutOfReach(
            f"slurm: the image of {option} can be entered only in a job, and the checks need "
            f"{install.missing()[0]}, which is not installed here."
        )
    else:
        command, variables = _after_setup(resources), environment.for_sbatch(resources)
    variables["SLURM_PROCID"] = "0"
    shown = f"slurm.python: `{shlex.join(words)}`"
    try:
        return remote.call(command, variables, partial(_inside, work, paths, sights(paths)), what)
    except remote.OtherVersion as other:
        raise _other_version(shown, f"launcher {other}") from None
    except remote.NoRequest:
        raise OutOfReach(
            f"{shown} does not pass its standard input on. For podman, add --interactive."
        ) from None
    except remote.NotStarted as failure:
        said = " ".join(failure.said).rstrip(".")
        if entry := re.search(r"entry \d+ of slurm.setup", said):
            cause = said.partition("error: entry")[0].strip() or "it wrote nothing"
            raise OutOfReach(f"slurm.setup: {entry[0]} fails on this machine: {cause}.") from None
        if not (lacking := re.search(r"No module named '?([\w.]+)", said)):
            how = f"{ending(failure.code)} on this machine: {said or 'it wrote nothing'}"
            raise OutOfReach(f"{shown} {how}.") from None
    if lacking[1].startswith("launcher."):
        raise _other_version(shown, _version(command, variables))
    raise InputError(
        f"{shown} starts a Python that has no module {lacking[1]}. Install launcher {__version__} "
        "there (`pip install .`), or bind the folder of an environment that has it."
    )


def _after_setup(resources: Resources) -> list[str]:
    """As the batch script would start it, but a check must not allocate anything."""
    idle = [f"{name}() {{ :; }}" for name in _ALLOCATING]
    lines = [*idle, "{ :", *scripts.setup_lines(resources), "} </dev/null >&2", 'exec "$@"']
    return ["bash", "-c", "\n".join(lines), "bash", *resources.python_command]


def _version(command: list[str], variables: Mapping[str, str]) -> str:
    asked = [*command, "-m", "launcher", "--version"]
    done = subprocess.run(asked, env=variables, input="", capture_output=True, text=True)
    found = re.search(r"launcher \d\S*", done.stdout)
    return found[0] if found and found[0] != f"launcher {__version__}" else "an earlier launcher"


def _other_version(shown: str, theirs: str) -> InputError:
    return InputError(
        f"{shown} has {theirs}, but this is launcher {__version__}. Install the same version in "
        "both places."
    )


def _inside(work: Callable[[], Result], paths: Paths, seen: Sights) -> Result:
    if not os.environ.pop("SLURM_PROCID", None):
        raise InputError(
            "slurm.python: does not pass the environment on, from which a rank learns its number. "
            "Leave out --cleanenv, --containall or the like."
        )
    if lacking := install.missing():
        raise InputError(
            f"slurm.python: its Python, {sys.executable}, lacks {', '.join(lacking)}. Install the "
            "whole launcher there (`pip install .`)."
        )
    problems = []
    for path, part in unseen(seen):
        if paths[path] == _DEFAULT_CACHE and path != default_cache():
            continue  # slurm.env or the image names another.
        if part != path and os.path.lexists(path):
            problems.append(only_inside(paths[path], path))
        else:
            problems.append(
                f"{paths[path]}: slurm.python does not see {part}. Bind it, or a folder above it, "
                "under the same path (`--bind FOLDER` for apptainer)."
            )
    if problems:
        raise InputError(*problems)
    return work()


def only_inside(name: str, path: Path) -> str:
    return (
        f"{name}: {path} is there only inside slurm.python, but the launcher reads it outside too. "
        "Use a shared folder that is bound under its own path."
    )
