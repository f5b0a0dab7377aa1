"""From a `sweep:` section to its trials."""

import math
from statistics import median

import pytest

from launcher.config.loading import load
from launcher.errors import InputError
from launcher.sweeps.loading import load_trials

BASE = "output: out\nmodel: {name: some/model}\ndata: {train: rows.jsonl, eval_size: 0.1}\n"
RATES = "grid: {train.learning_rate: [1e-4, 1e-3]}"


@pytest.fixture
def trials(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n')

    def of(section, *overrides):
        (tmp_path / "run.yaml").write_text(f"{BASE}sweep: {{{section}}}\n")
        sweep = load_trials(tmp_path / "run.yaml", overrides)
        return sweep and {trial.name: trial.loaded.config for trial in sweep.trials}

    return of


def test_a_grid_gives_each_combination_its_own_folder(trials, tmp_path):
    found = trials("grid: {train.learning_rate: [1e-4, 1e-3], adapter: {r: [8, 32]}}")
    assert {name: (c.train.learning_rate, c.adapter.r) for name, c in found.items()} == {
        "learning_rate-0.0001_r-8": (1e-4, 8),
        "learning_rate-0.0001_r-32": (1e-4, 32),
        "learning_rate-0.001_r-8": (1e-3, 8),
        "learning_rate-0.001_r-32": (1e-3, 32),
    }
    assert [c.output for c in found.values()] == [tmp_path / "out/trials" / n for n in found]


def test_a_trial_is_the_single_run_with_its_values(trials, tmp_path):
    trial = trials("grid: {train.steps: [5]}", "train.epochs=2")["steps-5"]
    single = load(tmp_path / "run.yaml", ["sweep=null", "train.steps=5", f"output={trial.output}"])
    assert trial.model_dump() == single.config.model_dump()


def test_names_depend_on_neither_spelling_nor_order(trials):
    first = trials("grid: {train.learning_rate: [1e-4], train.epochs: [1]}")
    again = trials("grid: {train.epochs: [1.0], train.learning_rate: [0.0001]}")
    assert list(first) == list(again)


def test_any_text_gives_a_plain_folder_name_of_its_own(trials):
    texts = ["Be brief.", "be brief.", "../../x", "$(touch x); `y`", "é" * 300, "é" * 301]
    found = trials(f"grid: {{data.system_prompt: {texts!r}}}")
    assert [config.data.system_prompt for config in found.values()] == texts
    assert len({name.lower() for name in found}) == len(texts)
    assert all(set(name) <= set("abcdefghijklmnopqrstuvwxyz0123456789._-") for name in found)


def test_values_that_go_together_are_one_axis(trials):
    pairs = "[{adapter.r: 8, adapter.lora_alpha: 16}, {adapter: {r: 32, lora_alpha: 64}}]"
    found = trials(f"{RATES}, together: {pairs}").values()
    assert [(c.adapter.r, c.adapter.lora_alpha) for c in found] == [(8, 16), (32, 64)] * 2


def test_an_override_changes_an_axis_or_takes_it_out(trials):
    section = "grid: {train.learning_rate: [1e-4], adapter.r: [8, 32]}"
    assert len(trials(section, "sweep.grid.train.learning_rate=[1e-4,3e-4,1e-3]")) == 6
    assert list(trials(section, "sweep.grid.adapter.r=null")) == ["learning_rate-0.0001"]
    assert trials(section, "sweep=null") is None


def test_draws_follow_from_the_seed_and_more_keep_the_earlier(trials):
    space = "random: {train.learning_rate: {log_uniform: [1e-5, 1e-3]}, adapter.r: [4, 8, 16]}"
    few, many = (trials(f"{space}, samples: {count}") for count in (5, 60))
    assert (len(many), list(many)[:5]) == (60, list(few))
    assert not few.keys() & trials(f"{space}, samples: 5, seed: 1").keys()
    powers = [math.log10(config.train.learning_rate) for config in many.values()]
    assert -5 <= min(powers) < -4.8 and -3.2 < max(powers) <= -3
    assert median(powers) == pytest.approx(-4, abs=0.3)
    assert {config.adapter.r for config in many.values()} == {4, 8, 16}


def test_a_range_draws_whole_numbers_only_for_a_key_that_counts(trials):
    ranks = trials("random: {adapter.r: {uniform: [2, 4]}}, samples: 9")
    assert sorted(config.adapter.r for config in ranks.values()) == [2, 3, 4]
    decays = trials("random: {train.weight_decay: {uniform: [0, 1]}}, samples: 4")
    assert [0 < config.train.weight_decay < 1 for config in decays.values()] == [True] * 4


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("halving: true", "has nothing to try"),
        ("grid: {train.learning_rat: [1e-4]}", 'Did you mean "learning_rate"'),
        ("grid: {train.learning_rate: 1e-4}", "must be a list of values"),
        ("grid: {train.learning_rate: []}", "must be a list of values"),
        ("grid: {train.learning_rate: [1e-4, 0.0001]}", "has a value twice"),
        ("grid: {train.learning_rate: [1e-4, -1]}", "(trial learning_rate--1)"),
        ("grid: {slurm.nodes: [1, 2]}", "cannot be swept"),
        ("grid: {output: [a, b]}", "cannot be swept"),
        (f"{RATES}, together: [{{train.learning_rate: 1}}]", "is also set by"),
        (f"{RATES}, halving: {{rungs: [0.6, 0.3]}}", "must rise"),
        (f"{RATES}, samples: 3", "there is no sweep.random"),
        ("random: {adapter.r: [4, 8]}", "needs sweep.samples"),
        ("random: {train.learning_rate: {log_uniform: [0, 1]}}, samples: 2", "must lie above 0"),
        ("random: {train.learning_rate: {uniform: [2, 1]}}, samples: 2", "the lower first"),
        ("random: {adapter.r: [4, 8]}, samples: 1001", "1,000 is the most"),
    ],
)
def test_a_mistake_is_named_once_with_its_line(trials, section, message):
    with pytest.raises(InputError) as refusal:
        trials(section)
    [problem] = refusal.value.problems
    assert "run.yaml:4" in problem
    assert message in problem


def test_an_override_that_the_sweep_would_hide_is_refused(trials):
    with pytest.raises(InputError, match="is swept, so this value would not be used"):
        trials(RATES, "train.learning_rate=1e-2")
