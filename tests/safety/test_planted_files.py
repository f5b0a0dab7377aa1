"""We delete only what we wrote.

The commands are first given in a clean folder, to learn every path that they write. A user's files
are then planted at those paths, and the commands are given again, with those that replace outputs.
"""

import shutil
from pathlib import Path

import pytest

from launcher import manifest
from launcher.cli.commands import COMMANDS
from tests.safety.conftest import CONFIGS

pytestmark = pytest.mark.ranks

LOOKING = ["status {}", "compare {}", "logs {}", "report {}", "evaluate {}", "cancel {}"]
TRYING = ["doctor run.yaml", "chat run", "push run me/mine"]
"""They write no file."""
GUARDED_ELSEWHERE = ["predict", "export"]
"""Too slow to be given once for each path. tests/using plants files in their way."""
STORIES = {
    "run": (
        [
            "submit run.yaml",
            "report run",
            "report run --output page.html",
            "merge run --output whole",
            "partition rows.jsonl clients --clients 2",
            "init rows.jsonl --model not/fetched --output first.yaml",
        ],
        [
            "check run.yaml",
            "prepare run.yaml",
            "submit run.yaml merge.dtype=bfloat16",
            "merge run --replace --dtype float16",
            "merge run --replace --dtype float16 --output whole",
            "run run.yaml",
            "submit run.yaml --extend train.steps=4",
            "finish run",
        ],
    ),
    "tracked": (["submit tracked.yaml"], []),
    "full": (["submit full.yaml"], []),
    "federated": (["submit federated.yaml"], ["submit federated.yaml merge.dtype=bfloat16"]),
    "series": (
        ["retrain series.yaml", "retrain series.yaml --force"],
        [
            "schedule series.yaml --cron @daily",
            "rollback series",
            *["retrain series.yaml --force"] * 3,
        ],
    ),
}
"""The commands that make the outputs, and those that replace or prune them."""


def every_command(story):
    making, replacing = STORIES[story]
    restart = [] if story == "series" else [f"submit {story}.yaml --restart"]
    looking = (command.format(story) for command in LOOKING)
    return [*making, *looking, *replacing, f"clean {story} --yes --unused-days 0", *restart]


def test_the_stories_give_every_command():
    given = [*TRYING, *GUARDED_ELSEWHERE]
    given += (command for story in CONFIGS for command in every_command(story))
    assert {command.split()[0] for command in given} == set(COMMANDS)


class Garden:
    """The planted files, each with a text of its own."""

    def __init__(self, desk):
        self.folder, self.outside = desk.folder, desk.folder / "scratch"
        self.planted = {}

    def plant(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        self.planted[path] = f"Chapter {len(self.planted)} of my thesis.\n".encode()
        path.write_bytes(self.planted[path])

    def _elsewhere(self):
        self.outside.mkdir(exist_ok=True)
        return self.outside / str(len(self.planted))

    def beside(self, path):
        """In each folder, and next to it under the kind of name that a leftover of ours has."""
        for folder in [path, *path.rglob("*")]:
            if folder.is_dir() and not folder.is_symlink():
                self.plant(folder / "thesis.txt")
                self.plant(folder.with_name(f".{folder.name}.old"))
        self.plant(path.with_name(f"{path.name}.bak"))

    def behind_folder(self, path):
        """The folder was moved to a scratch disk, where it got company."""
        if path.is_dir():
            moved = path.rename(self._elsewhere())
            self.plant(moved / "thesis.txt")
            path.symlink_to(moved)

    def behind_files(self, path):
        for file in _files(path):
            self.plant(mine := self._elsewhere())
            file.unlink()
            file.symlink_to(mine)

    def instead(self, path):
        """The user's own file or folder is where ours would go, under the same names."""
        for file in _files(path):
            self.plant(file)
        for hidden in path.rglob(manifest.NAME):
            del self.planted[hidden]
            hidden.unlink()

    def lost(self):
        """A file may have moved with its folder, as `--restart` sets a run aside."""
        moved = [path for path in self.folder.glob("*/earlier/**/*") if path.is_file()]
        return [
            str(path.relative_to(self.folder))
            for path, text in self.planted.items()
            if not any(
                one.name == path.name and one.is_file() and one.read_bytes() == text
                for one in [path, *moved]
            )
        ]


def _files(path):
    return [one for one in [path, *path.rglob("*")] if one.is_file() and not one.is_symlink()]


def written_by(desk, story):
    """The outputs, and the parts of those that are runs."""
    inputs = set(desk.folder.iterdir())
    desk.succeed(*STORIES[story][0])
    desk.keep()
    paths = sorted(set(desk.folder.iterdir()) - inputs)
    for folder in [desk.folder / story, *sorted(desk.folder.glob("series/run-0001"))]:
        paths.remove(folder)
        paths += [path for path in sorted(folder.iterdir()) if not path.is_symlink()]
    return paths


def assert_intact(desk, garden, commands):
    for command in commands:
        done = desk.give(command)
        assert not garden.lost(), f"{garden.lost()} lost when {done}"


def in_the_way_of_a_new_run(desk, story, path, plant):
    """All that we wrote is gone, so only the user's files are left."""
    garden = Garden(desk)
    plant(garden, path)
    for output in (story, "whole", "clients", "cache", "page.html", "first.yaml"):
        for file in _files(desk.folder / output):
            if file not in garden.planted:
                file.unlink()
    for folder in sorted((desk.folder / story).rglob("*"), reverse=True):
        if folder.is_symlink() and not folder.is_relative_to(path):
            folder.unlink()
        elif folder.is_dir() and not folder.is_symlink() and not _links_or_files(folder):
            shutil.rmtree(folder)
    return garden


def _links_or_files(folder):
    return [path for path in folder.rglob("*") if path.is_symlink() or path.is_file()]


def is_state(path: Path):
    """Other text in a file of a run's or the cache's own state is damage, and is repaired."""
    return path.name in ("state", "cache", "checkpoints", "metrics.jsonl", "config.yaml", "logs")


@pytest.mark.parametrize(
    "plant",
    [
        Garden.beside,
        pytest.param(Garden.behind_folder, marks=pytest.mark.slow),
        pytest.param(Garden.behind_files, marks=pytest.mark.slow),
    ],
)
def test_files_planted_all_over_a_run_survive_every_command(desk, plant):
    garden = Garden(desk)
    for path in written_by(desk, "run"):
        if not (plant is Garden.behind_files and path.name in ("state", "config.yaml")):
            plant(garden, path)
    assert len(garden.planted) > 5
    assert_intact(desk, garden, every_command("run"))


@pytest.mark.slow
def test_files_planted_all_over_a_run_survive_doctor(desk):
    garden = Garden(desk)
    for path in written_by(desk, "run"):
        garden.beside(path)
    assert_intact(desk, garden, TRYING)


@pytest.mark.slow
@pytest.mark.parametrize("plant", [Garden.beside, Garden.behind_folder, Garden.behind_files])
@pytest.mark.parametrize("story", STORIES)
def test_files_planted_at_each_path_in_turn_survive_every_command(desk, story, plant):
    """One path at a time, as the refusal over one would shield the others."""
    for path in written_by(desk, story):
        desk.put_back()
        plant(garden := Garden(desk), path)
        if garden.planted:
            assert_intact(desk, garden, every_command(story))


@pytest.mark.slow
@pytest.mark.parametrize("story", STORIES)
def test_a_users_own_files_under_the_names_of_our_outputs_survive(desk, story):
    for path in written_by(desk, story):
        if path.name == "cache":  # Its entries are named by hashes.
            continue
        desk.put_back()
        garden = in_the_way_of_a_new_run(desk, story, path, Garden.instead)
        assert_intact(desk, garden, every_command(story))
        if story != "series" and not is_state(path):
            desk.put_back()
            (garden := Garden(desk)).instead(path)
            assert_intact(desk, garden, every_command(story))
