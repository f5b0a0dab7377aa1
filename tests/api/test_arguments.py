"""A dict and a dict of overrides are read as the same YAML file and command line would be."""

from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from launcher import InputError
from launcher.api.arguments import converted
from launcher.config.layers import as_argument
from launcher.config.loading import load

LEAST = {"output": "run", "model": {"name": "org/base"}, "data": {"train": "rows.jsonl"}}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(config, overrides=None):
    with converted(config, overrides) as layers:
        return load(*layers).config


def test_a_dict_gives_the_config_of_the_same_file(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/site.yaml").write_text("data: {cache: tokens}\nslurm: {partition: gpu}")
    (tmp_path / "run.yaml").write_text(
        "extends: site/site.yaml\noutput: run\nmodel: {name: ./base}\n"
        "data: {train: [a.jsonl, {path: b.jsonl, weight: 0.5}], shuffle: false}\n"
        "train: {learning_rate: 1e-5, steps: 7}\nadapter: {target_modules: [k_proj, q_proj]}\n"
        "slurm: {account: '007', time: 2h, qos: 'null'}\nmerge: true"
    )
    given = {
        "extends": Path("site/site.yaml"),
        "output": Path("run"),
        "model": {"name": Path("base")},
        "data": {"train": ("a.jsonl", {"path": "b.jsonl", "weight": 0.5}), "shuffle": np.False_},
        "train": {"learning_rate": np.float64(1e-5), "steps": np.int64(7)},
        "adapter": {"target_modules": {"q_proj", "k_proj"}},
        "slurm": {"account": "007", "time": timedelta(hours=2), "qos": "null"},
        "merge": True,
    }
    assert loaded(given) == loaded("run.yaml")
    assert loaded(given).data.cache == tmp_path / "site/tokens"
    assert "extends" in given


OVERRIDES = {
    "train.steps": 20,
    "train.learning_rate": 3e-5,
    "adapter": {"r": 4, "alpha": 8},
    "data.eval": ["held out.jsonl"],
    "data.template_options": {"a.b": 'say "é😀": #\n', "on": False},
    "slurm": None,
}


def test_overrides_are_laid_over_the_config_as_on_the_command_line(tmp_path):
    config = loaded(LEAST | {"train": {"epochs": 3}, "slurm": {"nodes": 2}}, OVERRIDES)
    assert (config.train.steps, config.train.learning_rate, config.adapter.r) == (20, 3e-5, 4)
    assert config.data.eval == [str(tmp_path / "held out.jsonl")]
    assert config.slurm is None


def test_overrides_survive_as_the_arguments_of_a_job():
    with converted(LEAST, OVERRIDES) as (source, overrides):
        arguments = [as_argument(override) for override in overrides]
    assert arguments[0] == "train.steps=20"
    assert load(source, arguments).config == load(source, overrides).config


def endless():
    (inside := []).append(inside)
    return inside


@pytest.mark.parametrize(
    ("config", "overrides", "problem"),
    [
        (LEAST | {"train": {"stepz": 1}}, None, 'config: train.stepz: .*Did you mean "steps"'),
        (LEAST | {"train": {"steps": 1.5}}, None, "config: train.steps: must be a whole number"),
        (LEAST | {"extends": "none.yaml"}, None, "config: extends: there is no file"),
        ({"output": "run"}, None, "config: model: is required"),
        (LEAST, {"train.learning_rate": float("nan")}, "overrides: train.learning_rate: must be"),
        (LEAST, {"train.steps": object()}, "overrides: train.steps: cannot be of type object"),
        (LEAST, {"callbacks": [print]}, r"overrides: callbacks.0: .* file\.py:name"),
        (LEAST, {"data.train": iter([])}, r"overrides: data.train: .* datasets\.Dataset"),
        (LEAST, {"data.train": endless()}, "overrides: data.train.0.*nested more than"),
        (LEAST, {"train..steps": 1}, 'overrides: "train..steps" is not a dotted key'),
        (LEAST, {"extends": "a.yaml"}, "overrides: extends: can only be given in the config"),
        (LEAST, ["train.steps=1"], "overrides: must be a dict"),
        (None, None, "config: must be a YAML file's path or a dict"),
    ],
)
def test_a_mistake_names_its_key(config, overrides, problem):
    with pytest.raises(InputError, match=problem):
        loaded(config, overrides)
