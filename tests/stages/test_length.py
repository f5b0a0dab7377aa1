"""`finish`, `submit --extend`, a pause and a checkpoint's evaluation, through the command line."""

import json
import shutil
from pathlib import Path

import pytest

import launcher
from launcher import atomic, manifest
from launcher.errors import InputError
from launcher.evaluation import results, subjects
from launcher.merging.inputs import find_adapter
from launcher.runs import delivery, length, pausing
from launcher.runs.folder import RunFolder
from launcher.stages import claim, execute, extension, repairs, replacement, submission
from launcher.stages.settings import load_run
from launcher.stages.status import status
from launcher.stages.train import train
from tests.driver import Run
from tests.release import has_trained, unpacked
from tests.safety.commands import launch
from tests.safety.conftest import Desk

pytestmark = pytest.mark.ranks

WEIGHTS = "adapter_model.safetensors"
EXTEND = "submit run.yaml --extend train.steps=20"


@pytest.fixture
def desk(tmp_path, llama):
    return Desk(tmp_path, llama)


def folder(desk, name="run"):
    return RunFolder(desk.folder / name)


def outputs(run):
    return [(run.adapter / WEIGHTS).read_bytes(), (run.merged / "model.safetensors").read_bytes()]


def refusal(desk, command):
    done = desk.give(command)
    assert done.code == 2, str(done)
    return " ".join(done.err.split())


def test_a_copy_is_extended_and_keeps_its_result_when_killed(finished):
    shutil.copytree(finished.folder / "run", finished.folder / "copy")
    run, command = folder(finished, "copy"), f"{EXTEND} output=copy"
    before = outputs(run)
    launch(finished.folder, command, kill_when=lambda: run.saved_step() > 3)
    assert length.is_extending(run) and outputs(run) == before
    assert subjects.model_files(run) == (True, run.merged)

    finished.succeed(command)
    assert (status(run).state, delivery.read(run).step) == ("completed", 20)
    assert all(new != old for new, old in zip(outputs(run), before, strict=True))
    assert outputs(folder(finished)) == before
    assert "already done" in finished.give(command).err
    assert "The run was extended" in refusal(finished, "submit run.yaml output=copy")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("submit run.yaml train.steps=6", "give `submit --extend`"),
        (f"{EXTEND} train.learning_rate=1e-3", "train.learning_rate: was 0.01"),
        (f"{EXTEND} --restart", "Give one."),
        (f"{EXTEND} output=typo", "holds no run to extend"),
        ("submit run.yaml --extend train.epochs=1", "gives 2 steps, and the run has done 3"),
        ("evaluate run/checkpoints/step-1", "The run's checkpoints are: step-2, step-3"),
    ],
)
def test_refusals_name_their_cause(finished, command, cause):
    assert cause in refusal(finished, command)
    assert status(folder(finished)).state == "completed"


def test_a_run_without_its_last_checkpoint_is_not_extended(finished):
    shutil.rmtree(folder(finished).checkpoints / "step-3")
    assert "step-3 was cleaned or deleted" in refusal(finished, EXTEND)


@pytest.mark.parametrize("linked", [False, True])
def test_a_kill_between_the_renames_loses_neither_result(finished, monkeypatch, linked):
    run, rename = folder(finished), Path.rename
    if linked:
        run.adapter.symlink_to(run.adapter.rename(finished.folder / "scratch"))
    before, made = outputs(run)[0], delivery.Delivery(step=4, last_step=4)

    def publish(target):
        with atomic.new_folder(target) as new:
            (new / WEIGHTS).write_bytes(b"new")
            manifest.write(new, target.name)

    def killed(path, target):
        if path.name == "adapter" and path.parent.suffix == ".next":
            raise KeyboardInterrupt
        return rename(path, target)

    extension.begin(run)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", killed)
        replacement.deliver(run, made, publish)
    assert length.is_extending(run) and repairs.result_to_replace(run) is None
    replacement.deliver(run, made, publish)

    earlier = finished.folder / (
        "scratch-replaced-1" if linked else "run/earlier/replaced-1/adapter"
    )
    assert (outputs(run)[0], (earlier / WEIGHTS).read_bytes()) == (b"new", before)
    assert run.adapter.is_symlink() == linked and not list(finished.folder.rglob("*.next"))
    assert length.is_trained(run) and delivery.read(run) == made


def test_a_stopped_run_is_finished_once(stopped):
    run = folder(stopped)
    stopped.succeed("finish run")
    assert outputs(run)[0] == (run.checkpoints / "step-2" / WEIGHTS).read_bytes()
    for command in ("finish run", "submit run.yaml"):
        done = stopped.give(command)
        assert done.code == 0 and "already done: `finish` ended it at step 2" in done.err
    assert len(run.record("train").attempts) == 2


def test_a_run_with_nothing_trained_is_not_finished(stopped):
    shutil.rmtree(folder(stopped).checkpoints)
    assert "there is nothing to deliver" in refusal(stopped, "finish run")
    assert not length.is_finishing(folder(stopped))


def test_advice_names_the_best_checkpoint(stopped):
    run = folder(stopped)
    config = run.config()
    keeping = config.train.model_copy(update={"keep_best": True})
    run.store(config.model_copy(update={"train": keeping}), run.plan())
    (run.checkpoints / "step-9").mkdir()
    run.metrics.write_text('{"step": 2, "eval_loss": 1.0}\n{"step": 9, "eval_loss": 2.0}\n')
    for work in (lambda: find_adapter(str(run.path)), lambda: subjects.model_files(run)):
        with pytest.raises(InputError, match=r"`finish`, or name \S+/step-2\.$"):
            work()


@pytest.mark.parametrize("name", ["run", pytest.param("full", marks=pytest.mark.slow)])
def test_a_checkpoint_is_evaluated_apart_from_the_result(desk, name):
    run = folder(desk, name)
    desk.succeed(f"submit {name}.yaml train.eval_steps=2 merge=false evaluate=null")
    done = desk.give(f"evaluate {name}/checkpoints/step-2 evaluate.generate=1 --json")
    assert done.code == 0, str(done)
    scored = json.loads(done.out)
    lines = map(json.loads, run.metrics.read_text().splitlines())
    _, at_2, at_3 = (line["eval_loss"] for line in lines if "eval_loss" in line)
    assert scored["metrics"]["candidate"]["loss"] == pytest.approx(at_2, abs=1e-4)
    assert abs(at_2 - at_3) > 1e-3 and scored["models"]["candidate"].endswith("step-2")
    assert results.newest(run) is None


@pytest.mark.slow
def test_a_running_run_is_finished_and_then_extended_to_its_length(tmp_path, llama, undisturbed):
    run = Run(tmp_path, llama, merge=True, engine={"ranks_per_node": 2})
    command = run.launch("submit", run.config)
    run.wait_for_training(1)
    length.request_finish(RunFolder(run.path), 1)  # The command is slower to start than the run.
    assert json.loads(run.cli("finish", run.path, "--json"))["state"] == "completed"
    run.finish(command)
    assert run.step() < 100 and len(run.attempts()) == 1 and (run.path / "merged").is_dir()

    assert run.submit("--extend", "engine.ranks_per_node=1")["step"] == 100
    assert run.distance_from(undisturbed) <= 1e-5


@pytest.mark.slow
def test_python_finishes_and_extends(stopped):
    run = launcher.Run(stopped.folder / "run")
    assert run.finish(quiet=True).result_step == 2
    launcher.submit(stopped.folder / "run.yaml", extend=True, quiet=True)
    assert outputs(folder(stopped))[0] == (stopped.folder / "unbroken" / WEIGHTS).read_bytes()


@pytest.mark.slow
def test_a_paused_run_is_stopped_until_it_is_submitted(stopped, monkeypatch):
    monkeypatch.chdir(stopped.folder)
    run, loaded = folder(stopped), load_run(stopped.folder / "run.yaml", restart=True)
    report = claim.checked(loaded, True)
    with submission.taken_on(loaded, report, True, None, []):
        pausing.pause_at(run, 1, "by a test")
        execute.foreground(run, lambda: train(run, report.topology, None), None)
    now = status(run)
    assert (now.state, now.reason, len(now.attempts)) == (
        "stopped",
        "paused at step 1 by a test",
        1,
    )
    assert not (now.adapter or now.merged)
    stopped.succeed("submit run/config.yaml")
    assert outputs(run)[0] == (stopped.folder / "unbroken" / WEIGHTS).read_bytes()


@pytest.mark.slow
def test_a_run_of_the_last_release_is_extended(desk, tmp_path):
    source, run = unpacked(tmp_path), folder(desk)
    assert launch(desk.folder, "submit run.yaml", source=source).code == 0 and has_trained(source)
    before, scored = outputs(run), results.newest(run).time
    desk.succeed(EXTEND)
    assert (status(run).state, delivery.read(run).step) == ("completed", 20)
    assert all(new != old for new, old in zip(outputs(run), before, strict=True))
    assert results.newest(run).time > scored


@pytest.mark.slow
def test_a_merge_of_the_earlier_result_is_not_taken_for_the_new(finished):
    run = folder(finished)
    before = outputs(run)
    finished.succeed(f"{EXTEND} merge=false")
    (run.earlier / "replaced-1" / "merged").rename(run.merged)
    assert outputs(run)[1] == before[1]
    assert subjects.model_files(run) == (True, None)


@pytest.mark.slow
@pytest.mark.slurm
def test_jobs_are_finished_and_extended(tmp_path, llama, cluster):
    slurm = {"partition": "batch", "cpus_per_task": 1}
    run = Run(tmp_path, llama, cluster, steps=100_000, slurm=slurm, merge=True)
    run.submit()
    run.wait_for_training(1)
    assert json.loads(run.cli("finish", run.path, "--wait", "--json"))["state"] == "completed"
    first, merged = run.step(), outputs(RunFolder(run.path))[1]

    run.submit("--extend", "train.steps=200000")
    run.wait_for_training(2)
    assert "is running" in run.cli("submit", run.config, "--extend", code=2)
    run.cli("cancel", run.path)
    second = run.step()
    assert json.loads(run.cli("finish", run.path, "--wait", "--json"))["state"] == "completed"
    assert first < second == run.step() and outputs(RunFolder(run.path))[1] != merged
