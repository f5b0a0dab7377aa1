"""A sweep's config becomes the configs of its trials."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from launcher.checks.shared import Shared
from launcher.config.axes import Point
from launcher.config.layers import ConfigSource, Override
from launcher.config.loading import Loaded, Swept, load, load_sweep, overrides_of
from launcher.errors import InputError
from launcher.runs.folder import RunFolder
from launcher.runs.sweep import SweepFolder
from launcher.stages.settings import with_all_plugins


@dataclass(frozen=True)
class LoadedTrial:
    point: Point
    loaded: Loaded

    @property
    def name(self) -> str:
        return self.point.name

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.loaded.config.output)


@dataclass(frozen=True)
class LoadedSweep:
    folder: SweepFolder
    swept: Swept
    trials: list[LoadedTrial]

    @property
    def on_slurm(self) -> bool:
        return self.trials[0].loaded.config.slurm is not None

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for trial in self.trials for key in trial.point.values))


def load_trials(
    source: ConfigSource, overrides: Sequence[Override], extend: bool = False
) -> LoadedSweep | None:
    """None if the config is of one run."""
    if not (swept := load_sweep(source, overrides)):
        return None
    if extend:
        raise InputError(
            "--extend: a sweep compares its trials at one length. To train its winner further, "
            "give --extend with best/config.yaml of the sweep's folder."
        )
    trials, problems, shared = [], {}, Shared()
    for point in swept.points:
        try:
            loaded = with_all_plugins(load(source, [*overrides, *overrides_of(point)]), shared)
        except InputError as error:
            problems[point.name] = error.problems
        else:
            folder = SweepFolder(loaded.config.output)
            trials.append(LoadedTrial(point, _in_its_folder(loaded, folder, point)))
    stop_if_any(problems, len(swept.points))
    return LoadedSweep(folder, swept, trials)


def _in_its_folder(loaded: Loaded, sweep: SweepFolder, point: Point) -> Loaded:
    trackers = loaded.config.trackers
    if trackers.names and "trackers.name" not in point.values:
        name = f"{trackers.name or sweep.path.name}/{point.name}"
        trackers = trackers.model_copy(update={"name": name})
    own = {"output": sweep.trial(point.name).path, "trackers": trackers}
    return replace(loaded, config=loaded.config.model_copy(update=own))


def stop_if_any(problems: Mapping[str, Sequence[str]], trials: int) -> None:
    if found := list(by_trial(problems, trials)):
        raise InputError(*found)


def by_trial(texts: Mapping[str, Sequence[str]], trials: int) -> Iterator[str]:
    """Each text once, with the trial that it is about, unless it is about all."""
    alike: dict[str, list[tuple[str, str]]] = {}
    for name, own in texts.items():
        for text in dict.fromkeys(own):
            alike.setdefault(text.replace(f"trials/{name}", "trials/"), []).append((name, text))
    for found in alike.values():
        names = (name for name, _ in found)
        yield found[0][1] + (f" ({_some(names)})" if len(found) < trials or trials == 1 else "")


def _some(names: Iterable[str]) -> str:
    first, *others = names
    return f"trial {first}" + f" and {len(others)} more" * bool(others)
