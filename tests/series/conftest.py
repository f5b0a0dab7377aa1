import shutil

import pytest

from launcher.series.folder import Series
from tests.series.story import story  # noqa: F401


@pytest.fixture
def series(story, tmp_path):  # noqa: F811
    """A copy of the story's end: run-0001 is current, 0002 rolled back and 0003 rejected."""
    return Series(shutil.copytree(story.team.output, tmp_path / "models", symlinks=True))
