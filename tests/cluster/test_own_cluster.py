"""In the shell of `salloc --clusters`, only that job is looked for on the other cluster."""

import pytest

from launcher.cluster import slurm


@pytest.mark.parametrize(("name", "option"), [("far", ["--clusters=far"]), ("home", [])])
def test_only_the_shells_own_job_is_on_its_cluster(name, option, monkeypatch):
    given = []
    monkeypatch.setattr(slurm, "command", lambda *words: given.append(words) or "JobId=7 A=b")
    monkeypatch.setattr(slurm, "settings", lambda: slurm.ClusterSettings("home", "login", False))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_CLUSTER_NAME", name)
    slurm.own_job("7")
    slurm.job("7")
    slurm.cancel(["7"])
    assert [[word for word in one if "clusters" in word] for one in given] == [option, [], []]
    assert slurm.own_cluster() == (name if option else None)
