"""Site files by name, and what they ask for. tests/cluster/test_sites.py shows them to Slurm."""

import json
import subprocess
from pathlib import Path

import pytest

from launcher.config import sites
from launcher.config.loading import load
from launcher.errors import InputError

LEAST = "output: run\nmodel: {name: m}\ndata: {train: t}\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SBATCH_ACCOUNT", raising=False)


def slurm(text, *overrides):
    Path("run.yaml").write_text(text + "\n" + LEAST)
    return load(Path("run.yaml"), overrides).config.slurm


def problems(text, *overrides):
    with pytest.raises(InputError) as caught:
        slurm(text, *overrides)
    return caught.value.problems


@pytest.mark.parametrize("name", sites.shipped())
def test_each_site_says_that_it_was_not_run_and_asks_for_what_it_lacks(name):
    assert "This file was not run" in sites.shipped()[name].read_text().splitlines()[0]
    assert f"| `{name}` |" in (Path(__file__).parents[2] / "docs" / "sites.md").read_text()
    asked = problems(f"extends: {name}")
    assert all(f": is required by {name}.yaml. Give " in problem for problem in asked)
    answers = [f"{problem.split(': ')[1]}=mine" for problem in asked]
    settings = json.dumps(slurm(f"extends: {name}", *answers).model_dump(mode="json"))
    assert settings.count("mine") == len(asked) and "{site" not in settings


@pytest.mark.parametrize(
    ("written", "advice"),
    [
        ("perlmuter", 'Did you mean "perlmutter"?'),
        ("Jean_Zay", 'Did you mean "jean-zay"?'),
        ("lumi.yaml", 'Did you mean "lumi"?'),
        ("xyz", "Sites: alliance, alps, apptainer,"),
    ],
)
def test_a_name_that_is_no_site_gets_advice(written, advice):
    (problem,) = problems(f"extends: {written}")
    assert problem.startswith("run.yaml:1: extends: there is no file") and advice in problem


def test_the_users_own_file_wins_and_can_extend_the_shipped_one():
    Path("leonardo.yaml").write_text("slurm: {partition: mine}")
    assert slurm("extends: leonardo").gpus_per_node == 0
    Path("leonardo.yaml").write_text("extends: leonardo\nslurm: {account: a}")
    found = slurm("extends: leonardo")
    assert (found.account, found.partition) == ("a", "boost_usr_prod")


def test_nothing_is_asked_for_that_is_given_otherwise_or_not_needed(monkeypatch):
    assert slurm("extends: lumi", "slurm=null") is None
    assert slurm("extends: lumi\nslurm: {account: null, python: python}").account is None
    monkeypatch.setenv("SBATCH_ACCOUNT", "a")
    assert slurm("extends: juwels").account is None


def test_an_image_is_a_path_from_the_file_that_names_it_or_a_name(tmp_path):
    (tmp_path / "team").mkdir()
    Path("team/site.yaml").write_text("extends: apptainer\nsite: {image: my image.sif}")
    (problem,) = problems("extends: team/site.yaml")
    assert problem.endswith(f"2: site.image: there is no file {tmp_path}/team/my image.sif.")
    (image := tmp_path / "team" / "my image.sif").touch()
    assert slurm("extends: team/site.yaml").python[3] == str(image)
    found = slurm("extends: pyxis\nsite: {image: 'team/torch:1', mounts: '/a:/b,./team'}")
    assert found.srun == [
        "--container-image=team/torch:1",
        f"--container-mounts=/a:/b,{tmp_path}/team",
    ]


def test_an_answer_stays_text_in_a_shell_line():
    Path("s.yaml").write_text("asks: {site.name: a name}\nslurm: {setup: ['echo {site.name}']}")
    (line,) = slurm("extends: s.yaml", "site.name=a; echo $(echo b)").setup
    assert subprocess.check_output(["sh", "-c", line], text=True) == "a; echo $(echo b)\n"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("extends: apptainer\nsite: {imag: a}", 'asks for it. Did you mean "site.image"?'),
        ("site: lumi", "To use a site's file, name it under `extends`."),
        ("extends: apptainer\nsite: {image: [a]}", "run.yaml:2: site.image: must be text."),
    ],
)
def test_mistakes_under_site_are_named(text, problem):
    assert any(problem in found for found in problems(text))
