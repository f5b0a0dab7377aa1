"""Which of the submitter's Slurm variables reach sbatch."""

import pytest

from launcher.cluster import environment
from launcher.config.slurm import Resources
from launcher.errors import InputError

PROFILE = {"SBATCH_UENV": "pytorch", "SLURM_MPI_TYPE": "pmix", "SBATCH_TIMELIMIT": "5"}


@pytest.fixture
def passed(monkeypatch):
    def of(variables, **resources):
        monkeypatch.setattr(environment.os, "environ", variables)
        return environment.for_sbatch(Resources(**resources))

    return of


def test_a_profile_reaches_the_job_only_from_a_login_node(passed):
    assert passed(PROFILE) == PROFILE
    assert passed(PROFILE | {"SLURM_JOB_ID": "7", "SBATCH_QOS": "q"}) == {"SBATCH_QOS": "q"}


def test_the_config_beats_a_profile(passed):
    shaping = dict.fromkeys(["SBATCH_GRES", "SBATCH_EXPORT", "SBATCH_WAIT", "SBATCH_OUTPUT"], "x")
    gpus = dict.fromkeys(["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"], "0")
    given = PROFILE | shaping | gpus | {"SLURM_HINT": "multithread"}
    options = {"uenv": "other", "hint": "nomultithread"}
    assert passed(given, time="1h", sbatch=options) == {"SLURM_MPI_TYPE": "pmix"}


@pytest.mark.parametrize("name", ["SLURM_CLUSTERS", "SBATCH_CLUSTERS"])
def test_one_cluster_is_named_to_sbatch_alone(passed, name):
    assert passed({name: "a"}) == {"SBATCH_CLUSTERS": "a"}
    assert passed({name: "a,b"}, cluster="c") == {"SBATCH_CLUSTERS": "c"}
    assert passed({name: "a", "SLURM_JOB_ID": "7"}) == {}
    with pytest.raises(InputError, match=r"Name it in slurm\.cluster"):
        passed({name: "all"})
