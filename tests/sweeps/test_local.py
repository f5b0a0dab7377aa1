"""Sweeps on this machine, through the command line."""

import os
from collections import Counter
from pathlib import Path
from statistics import fmean, stdev

import pytest

import launcher
from launcher.checks import dry_run, plan
from launcher.errors import InputError
from launcher.runs.sweep import SweepFolder
from launcher.sweeps import checking
from launcher.sweeps.loading import load_trials
from tests.driver import Run
from tests.safety import commands

RATE = "train.learning_rate"
HALVING = {"rungs": [0.5]}


def weights(folder):
    return Path(folder, "adapter/adapter_model.safetensors").read_bytes()


def standing(now):
    return {one["settings"][RATE]: (one["state"], one["step"]) for one in now["trials"]}


def checked(run, *overrides):
    return checking.check(load_trials(run.config, overrides), restart=False)


@pytest.mark.ranks
def test_halving_finds_the_winner_and_goes_on_with_added_values(tmp_path, llama):
    grid = {"grid": {RATE: [1e-5, 1e-3, 1e30]}, "halving": HALVING}
    run = Run(tmp_path, llama, steps=6, sweep=grid, merge=True)
    trials = run.path / "trials"
    now = run.submit()
    assert [state for state, _ in standing(now).values()] == ["completed", "stopped", "failed"]
    assert (standing(now)[1e-3][1], standing(now)[1e-5][1]) == (6, 3)
    assert [one["reason"] for one in now["trials"][1:]] == ["lost at rung 1", "diverged"]
    assert (run.path / "best").readlink() == Path("trials/learning_rate-0.001")
    assert list(trials.glob("*/merged")) == [Path(now["merged"])]
    assert len(list(tmp_path.glob("cache/[0-9a-f]*/"))) == 1

    logs = sorted(trials.glob("*/logs/*"))
    now = run.submit(f"sweep.grid.{RATE}=[1e-5, 0.001, 1e30, 1e-2]")
    assert standing(now)[1e-2] == standing(now)[1e-3] == ("completed", 6)
    assert [log for log in sorted(trials.glob("*/logs/*")) if "0.01/" not in str(log)] == logs
    sweep = launcher.Sweep(run.path)
    assert sweep.best.path == trials / "learning_rate-0.01"
    assert sweep.merged == Path(now["merged"]) == sweep.best.path / "merged"

    # A trial that lost can be trained on, and its pause leaves no trace in its result.
    loser = trials / "learning_rate-1e-05"
    run.cli("submit", loser / "config.yaml", "merge=false")
    run.submit("sweep=null", f"{RATE}=1e-5", "output=single", "merge=false")
    assert weights(loser) == weights(tmp_path / "single")
    assert run.status()["best"] == now["best"]
    with pytest.raises(InputError, match=r"train\.batch_size: was 6"):
        checked(run, "train.batch_size=4")
    with pytest.raises(InputError, match=r"rung at step 1, which .* has passed"):
        checked(run, "sweep.halving.rungs=[0.2, 0.5]")


@pytest.mark.ranks
def test_an_interrupted_sweep_goes_on_and_ranks_by_the_mean_of_its_seeds(tmp_path, llama):
    run = Run(tmp_path, llama, steps=3, sweep={"grid": {"train.seed": [1, 2]}})
    first = run.path / "trials/seed-1/metrics.jsonl"
    environment = os.environ | run.environment
    stopped = commands.launch(tmp_path, "submit run.yaml", stop_when=first.exists, env=environment)
    assert (stopped.code, "Give the same command again" in stopped.out) == (1, True), stopped
    assert not (run.path / "trials/seed-2/metrics.jsonl").exists()

    said = run.cli("submit", run.config)
    losses = {one: one.metrics()[-1]["eval_loss"] for one in launcher.Sweep(run.path).trials}
    assert len(set(losses.values())) == 2
    assert f"{fmean(losses.values()):.4f} ± {stdev(losses.values()):.4f}" in said
    assert launcher.Run(run.path) == min(losses, key=losses.get)

    other = max(losses, key=losses.get)
    run.cli("submit", other.path / "config.yaml", "--extend", "train.steps=9")
    now = launcher.Sweep(run.path).status()
    assert other.status().eval_loss < min(losses.values())
    assert (now.state, Path(now.best)) == ("completed", min(losses, key=losses.get).path)


def test_trials_share_what_their_checks_find(tmp_path, llama, monkeypatch):
    calls = Counter()

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: calls.update([name]) or real(*given))

    count(plan, "summarize")
    count(dry_run, "examine")
    grid = {RATE: [1e-4, 3e-4, 1e-3], "adapter.r": [2, 4], "train.seed": [1, 2]}
    report = checked(Run(tmp_path, llama, steps=10, sweep={"grid": grid, "halving": True}))
    assert calls == {"summarize": 1, "examine": 2}
    assert len({one.plan.data.cache for one in report.reports}) == 1
    small, large = sorted({one.plan.size.trainable for one in report.reports})
    assert large == 2 * small
    assert (report.steps, report.full_steps) == (12 * 3 + 4 * 3 + 2 * 4, 120)
    assert any("LoRA's scale changes with the rank" in one for one in report.record.warnings)


def test_one_bad_trial_is_named_before_anything_is_written(tmp_path, llama):
    targets = {"adapter.target_modules": [["q_proj"], ["q_prj"]]}
    run = Run(tmp_path, llama, sweep={"grid": targets})
    said = run.cli("submit", run.config, code=2)
    assert "(trial target_modules-q_prj" in said
    assert not run.path.exists()


def test_losses_on_different_tokens_pick_no_winner(tmp_path, llama):
    run = Run(tmp_path, llama, sweep={"grid": {"data.system_prompt": ["Be brief.", "Be kind."]}})
    record = checked(run).record
    assert record.metric is None
    assert "data.system_prompt: gives the trials different held-out tokens" in record.unranked
    with pytest.raises(InputError, match="cannot be compared"):
        checked(run, "sweep.halving=true")
    assert checked(run, "sweep.metric=loss").record.metric == "loss"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.eval=null"], "ranks its trials on held-out rows, and there are none"),
        (["sweep.metric=none", "sweep.halving=true"], "needs a metric to rank by"),
        (["--extend", "train.steps=200"], "--extend: a sweep compares its trials at one length"),
    ],
)
def test_what_a_sweep_cannot_do_is_refused(tmp_path, llama, arguments, message):
    run = Run(tmp_path, llama, sweep={"grid": {RATE: [1e-4, 1e-3]}})
    assert message in run.cli("submit", run.config, *arguments, code=2)


@pytest.mark.parametrize("name", ["best", "trials", "state/notes.txt", "logs/notes.txt"])
def test_a_users_file_in_the_folder_is_left_alone(tmp_path, llama, name):
    run = Run(tmp_path, llama, sweep={"grid": {RATE: [1e-4, 1e-3]}})
    (run.path / name).parent.mkdir(parents=True)
    (run.path / name).write_text("mine")
    with pytest.raises(InputError, match=f"holds {name}"):
        checked(run)


def test_only_the_sweeps_own_link_counts_as_its_best(tmp_path, llama):
    run = Run(tmp_path, llama, sweep={"grid": {RATE: [1e-4]}})
    folder = SweepFolder(run.path)
    folder.state.mkdir(parents=True)
    folder.link_best("learning_rate-0.0001")
    folder.store(checked(run).record)  # The link alone, as after a lost record, is no obstacle.
    folder.best.unlink()
    folder.best.symlink_to(llama)
    with pytest.raises(InputError, match="holds best"):
        checked(run)
