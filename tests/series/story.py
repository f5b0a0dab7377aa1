"""The life of one series on the test cluster, lived once and looked at by several tests."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest

from tests.conftest import leave_out
from tests.series.team import SLURM, PrivateCron, Team, rows, wait_for

OTHERS = 'MAILTO=""\n# backups\n\n15 3 29 2 * true  # keep me\n'
ODD_NAME = """it's "100%" \\\\ $HOME `odd` \\%"""


@pytest.fixture(scope="session")
def story(tmp_path_factory, llama, _cluster):
    if not shutil.which("cron"):
        leave_out("the tests with a cron daemon (cron is not installed)")
    root = tmp_path_factory.mktemp("story")
    team = Team(root / ODD_NAME, llama, _cluster, root / "colours", slurm=SLURM)
    cron, seen = PrivateCron(root / "cron", _cluster), SimpleNamespace(team=team)

    def jobs():
        return _cluster.run("squeue", "--noheader", "--states=all", "--format=%j").split()

    def schedule(*options):
        command = (sys.executable, "-m", "launcher", "schedule", team.config, *options)
        team.finish(team.start(*cron.inside, *command))
        return cron.table()

    cron.table(OTHERS)
    # @reboot fires as the daemon starts, where a time of day would take up to a minute.
    seen.tables = [schedule("--cron", when, "--install") for when in ("0 2 * * *", "@reboot")]
    with cron.running():
        wait_for(team, team.notifications, "cron's retrain to end")
    seen.tables.append(schedule("--remove"))
    seen.first = team.current()

    before = jobs()
    with team.data.open("a") as file:
        file.write('{"prompt": "132: sky", "comple')
    seen.quiet = team.cli("retrain", team.config, "--quiet")
    seen.unchanged, seen.queued_needlessly = team.retrain(), len(jobs()) - len(before)

    with team.data.open("a") as file:
        file.write('tion": "blue"}\n')
    team.add(rows(range(200, 264)))
    with team.data.open("a") as file:
        file.write('{"prompt": "300: sky", "completion": "bl')
    calls = [team.launch("retrain", team.config, "--json") for _ in range(10)]
    seen.ten = [json.loads(team.finish(call))["action"] for call in calls]
    seen.queued_by_ten = sorted(name for name in jobs() if name.startswith("run-0002"))
    with team.data.open("a") as file:
        file.write('ue"}\n')
    wait_for(team, lambda: team.stage("run-0002", "promote") == "completed", "the second promotion")
    seen.second = team.current()

    team.shuffle_answers()
    seen.mail = team.cli("retrain", team.config, "--quiet")
    seen.when_killed = team.kill("run-0003", "evaluate")
    seen.recovery = team.retrain("--wait")
    seen.after_rejection = team.current()

    team.cli("rollback", team.output)
    seen.after_rollback = team.retrain()
    return seen
