"""What people and machines do to a run in mid-course."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
import yaml

from launcher.runs.folder import RunFolder
from tests import damage
from tests.conftest import leave_out
from tests.driver import Run
from tests.runs.recorded import as_released

pytestmark = pytest.mark.ranks

WEIGHTS = "adapter_model.safetensors"


def resumed(desk, config="run.yaml"):
    done = desk.give(f"submit {config} merge=false --json")
    assert done.code == 0, str(done)
    weights = [(desk.folder / name / WEIGHTS).read_bytes() for name in ("run/adapter", "unbroken")]
    assert weights[0] == weights[1]
    return json.loads(done.out)


def test_editing_the_stored_config_does_not_change_the_run(stopped):
    run = RunFolder(stopped.folder / "run")
    submitted, settings = run.config(), yaml.safe_load(run.config_file.read_text())
    settings["train"]["learning_rate"] = 0.5
    run.config_file.write_text(edited := yaml.safe_dump(settings))
    for name in ("check", "submit"):
        done = stopped.give(f"{name} run/config.yaml")
        assert done.code == 2
        assert "train.learning_rate: was 0.01 and is now 0.5" in done.err
    assert run.config() == submitted  # which is what a requeued job reads
    assert not [text for text in resumed(stopped)["warnings"] if "config.yaml" in text]
    assert (run.earlier / "replaced-1/config.yaml").read_text() == edited


def test_a_released_run_resumes_from_its_own_config_and_is_guarded_from_then_on(stopped):
    run = as_released(RunFolder(stopped.folder / "run"))
    resumed(stopped, "run/config.yaml")
    run.config_file.unlink()
    assert run.config().train.learning_rate == 0.01
    assert not run.earlier.exists()


def test_an_attempt_gives_the_step_that_it_really_began_from(stopped):
    damage.cut_short(stopped.folder / "run/checkpoints/step-2" / WEIGHTS)
    assert resumed(stopped)["attempts"][1]["from_step"] == 0


def test_ctrl_c_during_the_imports_is_quiet(tmp_path):
    (tmp_path / "yaml.py").write_text(
        "import signal\ntry:\n    signal.raise_signal(signal.SIGINT)\n"
        "except KeyboardInterrupt:\n    raise ImportError('as a C extension does') from None"
    )
    command = [sys.executable, "-m", "launcher", "status", "."]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.slow
def test_ctrl_c_at_any_moment_of_a_check_is_quiet(tmp_path, llama):
    run = Run(tmp_path, llama)
    for pause in (0.15, 0.3, 0.5, 0.8, 1.2, 1.7, 2.3, 3):
        for name in ("check", "submit"):
            process = run.launch(name, run.config, *["--dry-run"] * (name == "submit"))
            time.sleep(pause)
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate()[1]


@pytest.mark.slow
def test_a_run_that_is_renamed_stops_and_resumes_in_its_new_place(tmp_path, llama, undisturbed):
    run = Run(tmp_path, llama, train={"checkpoint_steps": 2})
    command = run.launch("submit", run.config)
    run.wait_for_training(1)
    old, run.path = run.path, run.path.rename(tmp_path / "renamed")
    assert f"output={run.path} to resume" in run.finish(command, code=1)
    assert not old.exists()
    assert run.status()["state"] == "stopped"
    run.submit(f"output={run.path}")
    run.assert_ends_like(undisturbed)


FILLING = """
mount -t tmpfs -o size=8m none disk
"$PYTHON" -m launcher submit run.yaml output=disk/run 2> first.err &
until grep -qs '"step": 3,' disk/run/metrics.jsonl || ! kill -0 $!; do sleep 0.02; done
cat /dev/zero > disk/filler
wait
mount -o remount,ro disk
"$PYTHON" -m launcher status disk/run --json > full.json
mount -o remount,rw disk
rm disk/filler
"$PYTHON" -m launcher submit run.yaml output=disk/run && cp -r disk/run run
"""


@pytest.mark.slow
def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(tmp_path, llama, undisturbed):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-m", "true"]).returncode:
        leave_out("a full disk (it needs a mount namespace)")
    run = Run(tmp_path, llama)
    (tmp_path / "disk").mkdir()
    run.finish(run.start("unshare", "-m", "sh", "-c", FILLING))
    full = json.loads((tmp_path / "full.json").read_text())
    assert full["state"] == "failed"
    for said in (f"{full['error']} {full['advice']}", (tmp_path / "first.err").read_text()):
        assert "No space left on device" in said
        assert "Traceback" not in said
    assert "free some space" in f"{full['error']} {full['advice']}".lower()
    run.assert_ends_like(undisturbed)
