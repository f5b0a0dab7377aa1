import shutil

import pytest

from launcher.series.folder import Series
from tests.series.story import story  # noqa: F401
from tests.series.team import Team, rows


@pytest.fixture(scope="session")
def past(tmp_path_factory, llama):
    """A team that has trained the story's three runs, on this machine and undisturbed."""
    team = Team(tmp_path_factory.mktemp("past"), llama)
    assert team.retrain()["outcome"] == "promoted"
    team.add(rows([132, *range(200, 264)]))
    assert team.retrain()["outcome"] == "promoted"
    team.add(rows([300]))
    team.shuffle_answers()
    assert team.retrain()["outcome"] == "rejected"
    team.cli("rollback", team.output)
    assert team.retrain()["action"] == "unchanged"
    return team


@pytest.fixture
def series(past, tmp_path):
    """A copy of that series: run-0001 is current, 0002 rolled back and 0003 rejected."""
    return Series(shutil.copytree(past.output, tmp_path / "models", symlinks=True))
