import pytest

from launcher.checks import services
from launcher.config.schema import Config
from launcher.errors import InputError


def check(trackers, setup=(), **env):
    least = {"output": "o", "model": {"name": "m"}, "data": {"train": "t"}}
    slurm = {"env": env, "setup": list(setup)}
    return services.check(Config(**least, trackers=trackers, slurm=slurm), queued=True)


@pytest.fixture(autouse=True)
def no_store(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.delenv("MLFLOW_ALLOW_FILE_STORE", raising=False)


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("", "is not set"),
        ("localhost:5000", "start with http://"),
        ("127.0.0.1:5000", "start with http://"),
        ("s3://me:hunter2@bucket", "start with http://"),
        ("http://me:hunter2", "not a valid URL"),
        ("http:/host", "names no server"),
        ("file://scratch/mlruns", "three slashes"),
        (f"file://{__file__}/mlruns", "is not a folder"),
        ("mssql://me:hunter2@127.0.0.1:9/runs", "is missing. Install it"),
    ],
)
def test_a_store_that_mlflow_cannot_use_is_refused(uri, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        check({"use": "mlflow"}, MLFLOW_TRACKING_URI=uri)
    assert "hunter2" not in str(refusal.value)


def test_stores_that_work_pass(tmp_path):
    for uri in (str(tmp_path / "new"), tmp_path.as_uri(), "http://127.0.0.1:9", "databricks"):
        assert check({"use": "mlflow", "project": "team/helpdesk"}, MLFLOW_TRACKING_URI=uri) == []


def test_setup_lines_may_name_the_store_but_not_mend_the_project():
    (warning,) = check({"use": "mlflow"}, setup=["source site.sh"])
    assert "is not set" in warning
    with pytest.raises(InputError, match=r"trackers\.project: .*WANDB_ENTITY"):
        check({"use": "wandb", "project": "team/helpdesk"}, setup=["source site.sh"])


def test_a_variable_that_the_job_would_lack_is_named():
    (warning,) = check({}, NOT_EXPORTED=None, PATH=None)
    assert warning.startswith("slurm.env.NOT_EXPORTED: ")
