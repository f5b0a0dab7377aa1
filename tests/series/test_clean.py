import pytest

import launcher
from launcher import manifest

pytestmark = pytest.mark.ranks


def test_clean_leaves_a_series_what_it_serves_and_may_promote(series):
    current, rolled_back, newest = (series.run(f"run-000{n}") for n in (1, 2, 3))
    needed = [set(manifest.names(run.path)) for run in (current, newest)]
    assert not launcher.clean(series.path).going  # The newest was judged against the second.
    with series.editing() as history:
        history["run-0003"].against = "run-0001"
    found = launcher.clean(series.path, yes=True, only=["checkpoints", "merged"])
    assert {item.path.parent for item in found.items if item.deleted} == {rolled_back.path}
    assert [set(manifest.names(run.path)) for run in (current, newest)] == needed
    assert launcher.Run(rolled_back.path).status().state == "completed"


def test_compare_tells_a_series_runs_apart_by_their_snapshots(series):
    settings = [run.settings for run in launcher.compare(series.path).runs]
    assert all(list(one) == ["data.train"] for one in settings)
    assert len({one["data.train"] for one in settings}) == 3
