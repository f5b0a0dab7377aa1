import random
import string
from pathlib import Path

import pytest
import yaml

from launcher import secrets
from launcher.cluster import environment, scripts
from launcher.config.loading import load, load_resources
from launcher.runs.folder import _storable

KEY = "q7Zp2LxV9mKd4RtY8wBn3HsJ"
SECRETS = {
    "SLACK_WEBHOOK": "https://chat.invalid/services/T0/B0/abc",
    "DB_PWD": "x",
    "DOOR": "swordfish",
    "PIN": "4711",
    "ACCOUNT_CODE": "83920174",
    "ALERTS": "https://push.invalid/my-topic",
    "NOTIFY_MODE": "https://push.invalid/my-topic",
    "SENTRY": "https://0a1b2c@errors.invalid/7",
    "WAREHOUSE": "Server=db;Uid=me;Pwd=abc",
    "OTEL_EXPORTER_OTLP_HEADERS": "team=abc",
    "AWS_SECRET_ACCESS_KEY": "/abc/def",
    "BLOB": f"/{KEY}",
    "HF_WRITE": KEY,
    "MLFLOW_TRACKING_URI": "postgresql://me:abc@db.invalid/runs",
    "HTTPS_PROXY": "me:abc@proxy.invalid:3128",
    "ALL_PROXY": "socks5://me:$a/c@proxy.invalid:1080",
    "MLFLOW_REGISTRY_URI": "mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3Dabc",
    "WANDB_BASE_URL": "https://wandb.invalid/?t=abc",
}
SETTINGS = {
    "NCCL_DEBUG": "INFO",
    "NCCL_SOCKET_IFNAME": "^lo,docker0",
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "CUDA_VISIBLE_DEVICES": "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "HF_TOKEN_PATH": "/home/me/token",
    "GOOGLE_APPLICATION_CREDENTIALS": __file__,
    "LD_LIBRARY_PATH": "/opt/cuda/lib64:/opt/nccl/lib:",
    "SCRATCH": "/scratch/me",
    "https_proxy": "http://proxy.invalid:3128",
    "MLFLOW_TRACKING_URI": "sqlite:////scratch/me/mlflow.db",
    "WANDB_NAME": "Qwen2ForSequenceClassification",
    "MAX_TOKENS": "512",
}


def test_only_plain_settings_may_be_stored():
    assert secrets.public(SECRETS) == dict.fromkeys(SECRETS)
    assert secrets.public(SETTINGS) == SETTINGS


def test_a_generated_key_is_withheld_under_any_name():
    draw = random.Random(0)
    for _ in range(500):
        name = "".join(draw.choices(string.ascii_uppercase, k=draw.randint(5, 12)))
        signs = draw.choice([string.hexdigits, string.ascii_lowercase, string.printable[:94]])
        assert not secrets.is_setting(name, "".join(draw.choices(signs, k=draw.randint(8, 40))))


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("export DB_PWD=x", True),
        (f"export THING={KEY}", True),
        ("--export=ALL,SLACK_WEBHOOK=https://chat.invalid/a", True),
        ("curl -d done https://hooks.chat.invalid/services/T0/B0/abc", True),
        (f"curl https://chat.invalid/api/webhooks/12/{KEY}", True),
        ("curl 'https://store.invalid/a?sv=1&sig=abc'", True),
        ("curl -H 'Authorization: Bearer abc' localhost", True),
        ("curl -u me:abc localhost", True),
        ('curl -H "Authorization: Bearer $MINE" -u "me:$MINE" "$SLACK_WEBHOOK"', False),
        ("curl -X POST http://localhost:8000/hooks/reload", False),
        ("export COMMIT=067b021c8b87a9e5e380b9173c704cf7340e30f5", False),
        ("export PYTHONPATH=$PWD/src HF_HUB_DISABLE_IMPLICIT_TOKEN=1", False),
        ("--wckey=lab", False),
    ],
)
def test_a_line_is_refused_only_on_evidence(line, secret):
    assert secrets.holds_secret(line) == secret


def stored(config, folder):
    path = folder / "run" / "config.yaml"
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(_storable(config)))
    return path


@pytest.fixture
def users_file(tmp_path):
    (tmp_path / "private.yaml").write_text(yaml.safe_dump({"slurm": {"env": SECRETS}}))
    (tmp_path / "run.yaml").write_text(
        "extends: private.yaml\noutput: run\nmodel: {name: m}\ndata: {train: t}\n"
        "slurm: {env: {NCCL_DEBUG: INFO}}\nmerge: {slurm: {env: {DOOR: sesame}}}\n"
    )
    return tmp_path / "run.yaml"


def test_a_stored_config_holds_no_secret_yet_hands_all_to_the_next_job(users_file, tmp_path):
    path = users_file
    for _ in range(3):
        config = load(path).config
        path = stored(config, tmp_path)
        written = path.read_text() + scripts.script(
            scripts.JobRequest("a", config.slurm, Path("/l"))
        )
        assert not [value for value in ("sesame", "swordfish", "invalid", KEY) if value in written]
        assert "export NCCL_DEBUG=INFO" in written
        assert SECRETS.items() <= environment.for_sbatch(config.slurm).items()
        assert load_resources(path).env["DOOR"] == "sesame"


def test_a_value_from_the_command_line_is_not_replaced_by_the_files(users_file, tmp_path):
    path = stored(load(users_file, ["slurm.env.DOOR=other"]).config, tmp_path)
    assert load(path).config.slurm.env["DOOR"] is None


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("slurm: [")])
def test_without_its_file_a_variable_is_inherited(users_file, tmp_path, monkeypatch, damage):
    path = stored(load(users_file).config, tmp_path)
    damage(tmp_path / "private.yaml")
    monkeypatch.setenv("DOOR", "exported")
    assert environment.for_sbatch(load(path).config.slurm)["DOOR"] == "exported"


def test_the_name_of_a_variable_cannot_be_shell_code():
    from launcher.config.slurm import Resources

    with pytest.raises(ValueError, match="is not the name of a variable"):
        Resources(env={"A;touch x": "1"})
