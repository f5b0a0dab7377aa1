"""The report on a sweep and on several runs, whose folders are written here with known figures."""

import itertools
import json
import math
import re
from statistics import fmean, stdev

import pytest
import torch
from safetensors.torch import save_file

from launcher import manifest
from launcher.cli.report import report
from launcher.errors import InputError
from launcher.report import effects, overlays
from launcher.runs import pausing
from launcher.runs.folder import RunFolder
from launcher.runs.records import Fault, StageRecord, Submission
from launcher.runs.sweep import SweepFolder, SweepRecord, Trial
from tests.series.test_report import browse, pixels
from tests.training import runs

RATE, SEED = "train.learning_rate", "train.seed"
MARKUP = "<script>alert(1)</script> & $x^$"


@pytest.fixture(scope="module")
def pattern(llama, tmp_path_factory):
    return runs.new_run(tmp_path_factory.mktemp("pattern"), llama)


def stage(pattern, path, values, loss, step=30, fault=None):
    """A run of 30 steps that has come to `step`, where its held-out loss is `loss`."""
    settings = pattern.config().model_dump(mode="json") | {"output": str(path)}
    for key, value in values.items():
        section, name = key.split(".")
        settings[section][name] = value
    run, config = RunFolder(path), pattern.config().model_validate(settings)
    run.store(config, pattern.plan())
    run.write("submission", Submission(stages=["train"]))
    lines = [{"step": 0, "eval_loss": 3.0}]
    for n in range(1, step + 1):
        line = {"step": n, "loss": loss + (3 - loss) * math.exp(-n / 5), "tokens": 10, "seconds": 1}
        lines.append(line | {"learning_rate": config.train.learning_rate * (1 - n / 31)})
    lines += [] if fault else [{"step": step, "eval_loss": loss}]
    run.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines))
    state = "completed" if not fault else "stopped" if fault.kind == "stop" else "failed"
    run.write("train", StageRecord(state=state, fault=fault))
    if not fault:
        run.adapter.mkdir()
        (run.adapter / "adapter_config.json").write_text("{}")
        save_file({"weight": torch.zeros(1)}, run.adapter / "adapter_model.safetensors")
        manifest.write(run.adapter, "adapter")
    return run


def loss_of(rate, rank, seed):
    return 1.2 + 0.2 * math.log10(rate / 3e-4) ** 2 + 0.5 / rank + 0.02 * seed


def halved(pattern, path, rates, ranks, kept):
    """Two seeds. The highest rate diverges, and all but `kept` settings stop at step 9."""
    sweep, trials = SweepFolder(path), []
    settings = sorted(itertools.product(rates, ranks), key=lambda one: loss_of(*one, 0))
    for (place, (rate, rank)), seed in itertools.product(enumerate(settings), (0, 1)):
        values, setting = {RATE: rate, "adapter.r": rank, SEED: seed}, f"lr-{rate:g}_r-{rank}"
        trial = Trial(name=f"{setting}_{seed}", values=values, setting=setting, steps=30, rungs=[9])
        trials.append(trial)
        folder, loss = sweep.trials / trial.name, loss_of(rate, rank, seed)
        if rate == max(rates):
            fault = Fault(kind="error", message=f"The loss of step 4 is not finite. {MARKUP}")
            stage(pattern, folder, values, 40.0, 3, fault)
            continue
        paused = None if place < kept else Fault(kind="stop", message="paused at step 9")
        # The early figures are the lowest, so a page that mixed them up would show it.
        run = stage(pattern, folder, values, loss, 9 if paused else 30, paused)
        pausing.note(run, 9, {"eval_loss": loss - 0.5})
    sweep.store(SweepRecord(keys=[RATE, "adapter.r", SEED], trials=trials, rungs=[0.3]))
    return sweep


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each chart, by its title."""
    found, draw = {}, effects.drawn

    def note(title, axes, *table):
        found[title] = axes
        return draw(title, axes, *table)

    for module in (effects, overlays):
        monkeypatch.setattr(module, "drawn", note)
    return found


def dots(axes):
    return sorted(tuple(line.get_xydata()[0]) for line in axes.lines if line.get_marker() == "o")


def words(axes):
    return sorted(text.get_text() for text in axes.texts)


def test_a_sweep_compares_only_trials_that_came_equally_far(pattern, tmp_path, drawn):
    sweep = halved(pattern, tmp_path, [1e-5, 3e-4, 1.0], [8], kept=1)
    report([sweep.path])

    result = drawn["Held-out loss of the result, by learning_rate"]
    seeds = [loss_of(3e-4, 8, seed) for seed in (0, 1)]
    assert dots(result) == [pytest.approx((3e-4, fmean(seeds)))]
    (((_, low), (_, high)),) = result.collections[0].get_segments()
    assert (high - low) / 2 == pytest.approx(stdev(seeds))
    assert result.get_xscale() == "log"
    assert words(result) == ["2", "2", "diverged", "stopped"]

    rung = drawn["Held-out loss at rung 1 (30% of the steps), by learning_rate"]
    assert dots(rung) == [pytest.approx((r, loss_of(r, 8, 0.5) - 0.5)) for r in (1e-5, 3e-4)]
    assert words(rung) == ["2", "diverged"]

    curves = [line for line in drawn["Training loss"].lines if line.get_gid()]
    assert sorted(line.get_linestyle() for line in curves) == ["-"] * 2 + ["--"] * 4
    page = (sweep.path / "report.html").read_text()
    assert re.search(r"Best run</dt><dd[^>]*>lr-0.0003_r-8_0<", page)
    assert f"{fmean(seeds):.4f} ± {stdev(seeds):.4f}" in page


def test_the_winner_is_shown_with_its_own_loss_and_earlier_trials_stay(pattern, tmp_path, drawn):
    sweep = halved(pattern, tmp_path, [1e-5, 3e-4, 1.0], [8], kept=2)
    sweep.link_best("lr-0.0003_r-8_0")
    stage(pattern, sweep.trials / "taken-out", {RATE: 1e-3}, 0.5)
    report([sweep.path])
    page = (sweep.path / "report.html").read_text()
    assert re.search(r"Winner</dt><dd[^>]*>lr-0.0003_r-8_0<", page)
    assert f"Its held-out loss</dt><dd>{loss_of(3e-4, 8, 0):.4g}<" in page
    assert (1e-3, 0.5) in dots(drawn["Held-out loss of the result, by learning_rate"])
    assert "finished" not in words(
        drawn["Held-out loss at rung 1 (30% of the steps), by learning_rate"]
    )


def test_several_runs_keep_text_as_text_and_unlike_batches_comparable(
    pattern, tmp_path, drawn, monkeypatch
):
    one = stage(pattern, tmp_path / "<b>one", {}, 1.5)
    other = stage(pattern, tmp_path / "other", {"train.batch_size": 2, "adapter.bias": MARKUP}, 1.0)
    monkeypatch.chdir(tmp_path)
    report([one.path, other.path])
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "<b>" not in page
    assert "<title>&lt;b&gt;one</title>" in page and "&lt;script&gt;alert(1)" in page
    assert drawn["Training loss"].get_xlabel() == "tokens"
    assert dots(drawn["Held-out loss of the result, by batch_size"]) == [(2, 1.0), (6, 1.5)]


def test_runs_that_are_damaged_or_have_no_step_yet_get_a_row(pattern, tmp_path):
    waiting = stage(pattern, tmp_path / "a", {}, 1.0, 0, Fault(kind="stop", message="cancelled"))
    waiting.metrics.unlink()
    for record in stage(pattern, tmp_path / "b", {}, 1.0).state.glob("*config*"):
        record.write_text("{")
    report([tmp_path])
    assert (tmp_path / "report.html").read_text().count('<tr class="run ') == 2


def test_mistakes_in_the_command_are_named(pattern, tmp_path):
    with pytest.raises(InputError, match="none below it"):
        report([tmp_path])
    one, other = (stage(pattern, tmp_path / name, {}, 1.0).path for name in "ab")
    with pytest.raises(InputError, match="ranks several runs"):
        report([one], metric="loss")
    with pytest.raises(InputError, match="no run has eval_lose"):
        report([one, other], tmp_path / "page.html", metric="lose")


@pytest.mark.slow
def test_fifty_trials_draw_offline_in_a_small_page(pattern, tmp_path):
    sweep = halved(pattern, tmp_path, [1e-5, 1e-4, 3e-4, 1e-3, 1e-1], [4, 8, 16, 32, 64], kept=9)
    report([sweep.path])
    dom, console, picture = browse(page := sweep.path / "report.html")
    assert console == [] and "<script" not in dom
    assert not re.search(r"""(src|href)=["'](?!#|data:)""", dom)
    assert dom.count('<tr class="run ') == 50
    assert min(pixels(picture, colour[1:]) for colour in overlays.COLOURS) > 50
    assert page.stat().st_size < 1_000_000
