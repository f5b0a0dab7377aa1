"""What a released version stored goes on under this one. It needs the project's git history."""

import signal
import subprocess

import pytest

from tests.driver import ROOT, Run

RELEASES = ["7b26515", "a4fffc2", "29ffab0"]


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("commit", RELEASES)
def test_a_run_that_a_release_began_ends_as_an_unbroken_one(commit, tmp_path, llama, undisturbed):
    release = tmp_path / "release"
    release.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "launcher"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=release, check=True)
    # Proof that the release's code ran, in the ranks too.
    witness = tmp_path / "witness"
    with (release / "launcher" / "training" / "loop.py").open("a") as loop:
        loop.write(f"open({str(witness)!r}, 'w').close()\n")
    run = Run(tmp_path, llama, engine={"activation_checkpointing": True}, merge=True)
    command = run.launch("submit", run.config, env={"PYTHONPATH": str(release)})
    run.wait_for_training(1)
    command.send_signal(signal.SIGINT)
    run.finish(command, code=1)
    assert witness.exists()

    assert run.status()["state"] == "stopped"
    assert run.submit()["state"] == "completed"
    assert run.attempts()[1]["from_step"] > 0
    run.assert_ends_like(undisturbed)
