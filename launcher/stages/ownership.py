"""Which paths in an output folder are the run's, and what of the user's is in a run's way."""

import os
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from launcher import atomic
from launcher.config.layers import ConfigSource, nested
from launcher.config.loading import Loaded
from launcher.config.schema import Config
from launcher.config.tree import Node
from launcher.errors import InputError
from launcher.runs import stored
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan
from launcher.stages import table


def entries(run: RunFolder) -> list[Path]:
    """What belongs to the run in this folder, and goes where it goes."""
    optional, tracked = [run.rounds.path, run.fedit], run.record_file("tensorboard").exists()
    with suppress(InputError):
        optional = _of_rounds(run, config := run.config())
        tracked = tracked or "tensorboard" in config.trackers.names
    optional += [run.path / "tensorboard"] * tracked
    outputs = (*table.outputs(run)[::-1], run.checkpoints, run.metrics, run.logs, run.config_file)
    # `state` is last, so that a folder which was half set aside still counts as a run.
    paths = (*outputs, *optional, run.path / "report.html", run.state)
    return [path for path in paths if os.path.lexists(path)]


def in_the_way(run: RunFolder, config: Config, restart: bool) -> list[Path]:
    """What a run of this config would overwrite, add to or follow, and no run has written."""
    # A submission that was cut short has stored its plan, and is not yet a run.
    ours = entries(run) if run.exists() or run.read("plan", Plan) else []
    folders = [run.model if config.full else run.adapter, run.checkpoints, *_of_rounds(run, config)]
    later = (path for path in table.outputs(run) if path != run.result)
    whole = [*folders, *later, run.metrics, run.config_file]
    found = [path for path in whole if os.path.lexists(path) and path not in ours]
    shared = [run.path / ".locks", *[run.earlier] * bool(ours)]
    shared += [run.path / "tensorboard"] * ("tensorboard" in config.trackers.names)
    logs = [run.logs / f"{name}.log" for name in (*table.names(), *config.trackers.names)]
    if not (restart and run.exists()):  # which moves these away, links too
        shared += [run.logs, run.state, run.checkpoints]
        found += (path for path in (run.metrics, *logs) if path.is_symlink() or path.is_dir())
        found += filter(Path.is_dir, [run.config_file])
    if not ours:
        found += filter(os.path.lexists, logs)
        inside = (path for path in run.state.rglob("*") if path.name != stored.SPARE)
        found += (path for path in inside if not path.match(atomic.PARTIAL))
    found += (path for path in shared if os.path.lexists(path) and not path.is_dir())
    return list(dict.fromkeys(found))


def own_output(source: ConfigSource, loaded: Loaded) -> Node | None:
    """For the config.yaml of a run that was copied or moved: the override that names its folder.

    The file still has the original's as `output`. One that the user has chosen since then stays.
    """
    if not isinstance(source, Path) or not loaded.place("output").startswith(f"{source}:"):
        return None
    run, output = RunFolder(source.parent.resolve()), loaded.config.output
    with suppress(InputError, OSError, KeyError, TypeError):
        if source.name != run.config_file.name or not run.exists():
            return None
        as_submitted = output == Path(run.settings().root["output"])
        # A run that --restart has set aside began in the folder around it.
        at_home = (
            output.resolve() == run.path or run.path.parent == RunFolder(output.resolve()).earlier
        )
        if as_submitted and not at_home:
            return nested(["output"], Node(str(run.path), str(source), quoted=True))
    return None


def source_around(config: Config) -> str | None:
    """The folder or pattern of rows that the run's own files would become part of."""
    run = RunFolder(config.output.resolve())
    own = (run.metrics, run.record_file("plan"), run.adapter / "adapter_config.json")
    for source in config.data.all_sources:
        path = Path(source.path)
        if path.is_absolute():
            root = next(folder for folder in (path, *path.parents) if folder.exists())
            pattern = ("**",) if path.is_dir() else path.relative_to(root).parts
            below = (p.relative_to(root.resolve()) for p in own if root.resolve() in p.parents)
            if any(_matches(file.parts, pattern) for file in below):
                return source.path
    return None


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    """As `glob` would, if the file were there already."""
    if not (parts and pattern):
        return not parts and pattern in ((), ("**",))
    visible = not parts[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or (visible and _matches(parts[1:], pattern))
    return visible and fnmatch(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _of_rounds(run: RunFolder, config: Config) -> list[Path]:
    return [run.rounds.path, run.fedit] if config.federated else []
