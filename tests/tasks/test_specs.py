"""A task is described in one place, which the login node can import at once."""

import ast
import subprocess
import sys

import pytest

from launcher.config.loading import load
from launcher.config.schema import Config
from launcher.config.task_types import BUILT_IN
from launcher.errors import InputError
from tests.driver import ROOT

CONFIG = "output: run\nmodel: {name: m}\ndata: {train: t}\n"


def test_no_file_names_a_task_type():
    assert list(BUILT_IN) == [
        "sft",
        "classification",
        "dpo",
        "embedding",
        "grpo",
        "reranker",
        "reward",
    ]
    named = [
        f"{file}:{node.lineno}"
        for file in (ROOT / "launcher").rglob("*.py")
        if "starter" not in file.parts  # Its job is to choose one, also from other trainers' words.
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and node.value in BUILT_IN
        if not file.name.startswith("grpo")  # It has a loss and a metric with tasks' names.
    ]
    assert not named


def test_a_mistake_is_named_without_a_heavy_import(tmp_path):
    (tmp_path / "mine.py").write_text("import torch")
    (tmp_path / "run.yaml").write_text(CONFIG + "task: {type: 'mine.py:Mine', size: 3}")
    script = (
        "import pathlib, sys; from launcher.config.loading import load\n"
        f"path = pathlib.Path({str(tmp_path / 'run.yaml')!r}); load(path)\n"
        "try: load(path, ['task.type=dpo'])\n"
        "except Exception as error: print(error, {'torch', 'numpy'} & set(sys.modules))"
    )
    said = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert "run.yaml:4: task.size: is not a known key." in said
    assert said.endswith(" set()\n")


@pytest.mark.parametrize(
    ("section", "problem"),
    [
        ("beta: 0.5", "task.beta: is for dpo and grpo, but task.type is sft."),
        ("type: dpo, group_size: 2", "task.group_size: is for embedding and reranker, but"),
        ("type: dpo, beta: -1", "task.beta: must be greater than 0"),
        ("type: dop", "'grpo', 'reranker' or 'reward', not \"dop\". Did you"),
        ("type: dpo, betta: 1", 'task.betta: is not a known key. Did you mean "beta"?'),
    ],
)
def test_an_option_belongs_to_its_task(tmp_path, section, problem):
    (tmp_path / "run.yaml").write_text(f"{CONFIG}task: {{{section}}}")
    with pytest.raises(InputError) as error:
        load(tmp_path / "run.yaml")
    [said] = error.value.problems
    assert problem in said


def test_a_stored_config_may_have_the_defaults_of_all_tasks():
    stored = {"type": "dpo", "beta": 0.2, "group_size": 8, "matryoshka": [], "pooling": None}
    config = Config(output="run", model={"name": "m"}, data={"train": "t"}, task=stored)
    assert config.model_dump()["task"] == {
        "type": "dpo",
        "beta": 0.2,
        "loss": "sigmoid",
        "gamma": 0.5,
    }
