import os
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.cli.app import main
from launcher.config.loading import load
from launcher.errors import InputError
from launcher.retrain import scheduling
from launcher.retrain.cron import Table, checked_times
from tests.conftest import leave_out
from tests.series.story import ODD_NAME
from tests.series.team import SLURM, PrivateCron, Team
from tests.testbed import wait_until


def schedule(capsys, *arguments, code=0):
    with pytest.raises(SystemExit) as ended:
        main(["schedule", *map(str, arguments)])
    said = capsys.readouterr()
    assert ended.value.code == code, said
    return said


@pytest.mark.parametrize(
    "times",
    [
        "0 2 * * *",
        "*/15 8-18/2 1,15 JAN-jun mon-fri",
        "@annually",
        "0 */24 29 2 *",
        "0 0 31 2 sun-sun",
    ],
)
def test_times_that_cron_takes_pass(times):
    assert checked_times(f" {times}\n") == times


@pytest.mark.parametrize(
    "times",
    [
        "",
        "0 2 * *",
        "0 24 * * *",
        "*/0 * * * *",
        "5-1 * * * *",
        "* * * * * rm",
        "0 2 * * %",
        "*/90 * * * *",
        "0 */48 * * *",
        "0 2 31 feb,4 *",
        "5/10 * * * *",
    ],
)
def test_times_that_cron_would_not_take_are_refused(times):
    with pytest.raises(InputError, match="--cron"):
        checked_times(times)


def test_a_range_up_to_sunday_is_written_as_every_cron_takes_it():
    assert checked_times("0 2 * * mon-SUN,5-0/2") == "0 2 * * mon-7,5-7/2"


def test_entry_carries_what_the_config_needs_but_no_secret(tmp_path, monkeypatch, capsys):
    variables = {"ROWS": str(tmp_path), "HF_HOME": "/hub", "HF_TOKEN": "hunter2", "OTHER": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    webhook = "http://127.0.0.1:9/hunter2"
    team = Team(tmp_path, "m", data={"train": "${ROWS}/rows.jsonl"}, retrain={"webhook": webhook})
    said = schedule(capsys, team.config, "--cron", "0 2 * * *")
    assert f" ROWS={tmp_path} " in said.out
    assert " HF_HOME=/hub " in said.out
    assert "OTHER" not in said.out
    assert "HF_TOKEN is a secret" in said.err
    refusal = schedule(capsys, team.config, f"retrain.webhook={webhook}", "--cron=@daily", code=2)
    assert "hunter2" not in said.out + said.err + refusal.err


def test_entry_carries_the_variables_of_paths_but_not_of_commands(tmp_path, monkeypatch, capsys):
    (tmp_path / "site.yaml").write_text("data: {cache: ~/cache}")
    for name in ("SITE", "HOME", "DOOR"):
        monkeypatch.setenv(name, str(tmp_path))
    team = Team(tmp_path, "m", extends="${SITE}/site.yaml", retrain={"on_promote": "echo ${DOOR}"})
    words = schedule(capsys, team.config, "--cron=@daily").out.split()
    assert {f"SITE={tmp_path}", f"HOME={tmp_path}"} <= set(words)
    assert f"DOOR={tmp_path}" not in words


def test_entry_carries_what_decides_where_a_run_goes(tmp_path, monkeypatch, capsys):
    variables = {
        "CUDA_VISIBLE_DEVICES": "2,3",
        "SSL_CERT_DIR": "/etc/certs",
        "REQUESTS_CA_BUNDLE": "/etc/certs/all.pem",
        "ALL_PROXY": "socks5://127.0.0.1:9",
        "PYTHONUSERBASE": "/scratch/python",
        "HF_TOKEN_PATH": "/scratch/token",
        "TEAM": "helpdesk",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    team = Team(tmp_path, "m", data={"train": "${TEAM}.jsonl"})
    words = schedule(capsys, team.config, "--cron=@daily").out.split()
    assert {f"{name}={value}" for name, value in variables.items()} <= set(words)


@pytest.mark.parametrize(
    "override",
    [
        "slurm.env.DOOR=hunter2",
        "slurm={env: {DOOR: hunter2}}",
        "merge.slurm.env={DB_PWD: hunter2}",
        "retrain={webhook: 'http://127.0.0.1:9/hunter2'}",
    ],
)
def test_no_way_to_write_an_override_puts_a_secret_in_the_crontab(tmp_path, override):
    file = Team(tmp_path, "m").config
    with pytest.raises(InputError, match="crontab") as refusal:
        scheduling.command(Table("crontab"), file, [override], load(file, [override]).config)
    assert "hunter2" not in str(refusal.value)


def test_scron_lines_hold_neither_blanks_nor_quotes_and_the_log_may(tmp_path):
    team = Team(tmp_path, "m", None, tmp_path / "Zoë's models", slurm=SLURM)
    config, table = load(team.config, []).config, Table("scrontab")
    options = scheduling.scron_options(config)
    command, _ = scheduling.command(table, team.config, [], config)
    *lines, _ = table.entry("key", "@daily", command, options).splitlines()
    assert "#SCRON --job-name=Zoë_s_models-retrain" in lines
    assert all(len(line.split()) == 2 and "'" not in line for line in lines)
    assert subprocess.run(["sh", "-c", command], cwd="/").returncode == 2
    assert "model.name" in (config.output / "retrain.log").read_text()
    with pytest.raises(InputError, match=r"slurm\.account: .* blank"):
        table.entry("key", "@daily", command, options | {"account": "a b"})


def test_table_that_cannot_be_read_is_not_overwritten(tmp_path, monkeypatch, capsys):
    crontab = tmp_path / "crontab"
    crontab.write_text('#!/bin/sh\necho "$1" >> "$0.calls"; echo "Permission denied" >&2; exit 1')
    crontab.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    said = schedule(capsys, Team(tmp_path, "m").config, "--cron=@daily", "--install", code=1)
    assert "Permission denied" in said.err
    assert (tmp_path / "crontab.calls").read_text() == "-l\n"


def test_wrapper_passes_a_failure_on_from_a_bare_environment(tmp_path):
    team = Team(tmp_path / ODD_NAME, "m", data={"train": "missing.jsonl"})
    wrapper = Path(__file__).parents[2] / "slurm" / "retrain.sh"
    bare = {"PYTHON": sys.executable, "HOME": str(tmp_path)}
    done = subprocess.run([wrapper, team.config], env=bare, capture_output=True, text=True)
    assert done.returncode == 2
    assert f"{ODD_NAME}/missing.jsonl: no such file" in done.stderr


@pytest.mark.slow
@pytest.mark.slurm
def test_cron_fires_by_the_clock_through_a_login_shell(tmp_path, llama, cluster):
    slurm = SLURM | {"setup": ["true"]}
    team = Team(tmp_path / ODD_NAME, llama, cluster, tmp_path / "models", slurm=slurm)
    cron = PrivateCron(tmp_path / "cron", cluster)
    command = (sys.executable, "-m", "launcher", "schedule", team.config, "--cron=* * * * *")
    team.finish(team.start(*cron.inside, *command, "--install"))
    with cron.running():
        wait_until(team.notifications, "cron's retrain to end", 600)
    assert team.notifications() == [("promoted", "run-0001")]
    assert len(team.history()) == 1


@pytest.mark.slow
@pytest.mark.slurm
def test_scrontab_fires_a_retrain_and_keeps_other_entries(tmp_path, llama, cluster):
    if cluster.version == "22.05":
        leave_out("the test of scrontab (Debian's Slurm 22.05 has none)")
    others = "#SCRON --time=1\n15 3 1 1 * true\n"
    (tmp_path / "others").write_text(others)
    cluster.run("scrontab", tmp_path / "others")
    slurm = SLURM | {"partition": "batch"}
    team = Team(tmp_path / ODD_NAME, llama, cluster, tmp_path / "my models", slurm=slurm)
    for times in ("@daily", "* * * * *"):
        team.cli("schedule", team.config, "--scrontab", "--cron", times, "--install")
    assert cluster.run("scrontab", "-l").count("launcher retrain") == 1
    wait_until(team.notifications, "a later retrain to send the outcome", 600)
    team.cli("schedule", team.config, "--scrontab", "--remove")
    assert cluster.run("scrontab", "-l") == others.strip()
    assert team.notifications() == [("promoted", "run-0001")]
    assert (tmp_path / "my models" / "retrain.log").exists()
    cluster.run("scrontab", "-r")
