"""How users' code is named, stored and imported."""

import pytest

from launcher.config.loading import load
from launcher.errors import InputError
from launcher.runs import identity
from tests.runs.recorded import recorded

CONFIG = "output: run\nmodel: {name: m}\ndata: {train: t, transform: '%s'}\n"
MINE = "def clean(row):\n    from helpers.text import tidy\n    return tidy(row)\n"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers/text.py").write_text("def tidy(row):\n    return row['a']\n")
    (tmp_path / "json.py").write_text(MINE)
    (tmp_path / "run.yaml").write_text(CONFIG % "json.py:clean")
    return tmp_path


def test_a_run_keeps_the_source_that_it_was_submitted_with(project):
    config, run = load(project / "run.yaml").config, recorded(project / "run")
    run.store(config, run.plan())
    (project / "json.py").unlink()
    (project / "helpers/text.py").write_text("tidy = None")
    plugin = run.config().plugins["data.transform"]
    clean = plugin.load("data.transform")
    assert clean({"a": 1}) == 1
    with pytest.raises(InputError) as error, plugin.running("data.transform"):
        clean({})
    assert f"{project}/helpers/text.py:2: KeyError: 'a'\n    return row['a']" in str(error.value)


def test_an_edit_is_a_change_of_the_run_and_a_move_is_none(project):
    before = load(project / "run.yaml").config
    (project / "json.py").rename(project / "mine.py")
    (project / "run.yaml").write_text(CONFIG % "mine.py:clean")
    assert identity.changed_settings(before, load(project / "run.yaml").config) == []
    (project / "helpers/text.py").write_text("tidy = dict")
    (change,) = identity.changed_settings(before, load(project / "run.yaml").config)
    assert change.startswith("data.transform: its source")


def test_a_module_is_named_with_its_package(project, monkeypatch):
    (project / "lab_code").mkdir()
    (project / "lab_code/__init__.py").write_text("")
    (project / "lab_code/rows.py").write_text("from .names import NAME\nclean = NAME")
    (project / "lab_code/names.py").write_text("NAME = 'first'")
    monkeypatch.syspath_prepend(project)
    config = load(project / "run.yaml", ["data.transform=lab_code.rows:clean"]).config
    (project / "lab_code/names.py").write_text("NAME = 'second'")
    assert config.plugins["data.transform"].load("") == "first"


@pytest.mark.parametrize(
    ("reference", "said"),
    [
        ("json.py", "file.py:name or package.module:name"),
        ("jsn.py:clean", 'Did you mean "json.py"'),
        ("nowhere.rows:clean", "there is no module nowhere"),
        ("broken.py:clean", "broken.py:2: invalid syntax"),
    ],
)
def test_a_wrong_reference_is_named_with_its_place(project, reference, said):
    (project / "broken.py").write_text("\nclean = = 1\n")
    (project / "run.yaml").write_text(CONFIG % reference)
    with pytest.raises(InputError, match=f"run.yaml:3: data.transform: .*{said}"):
        load(project / "run.yaml")


@pytest.mark.parametrize("token", ["hf_" + "aB3" * 12, "sk-proj-" + "aB3_" * 12])
def test_source_that_holds_a_secret_is_refused(project, token):
    text = project / "helpers/text.py"
    text.write_text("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 = 'hf_hub_download_with_retries'\n")
    assert load(project / "run.yaml").config.plugins
    text.write_text(f"NOTES = '''\nkey: {token}\n'''")
    with pytest.raises(InputError, match=r"text\.py:2: this looks like a secret") as error:
        load(project / "run.yaml")
    assert token not in str(error.value)


def test_own_modules_on_the_path_are_stored_and_find_their_data_files(project, monkeypatch):
    (project / "lab_rules").mkdir()
    (project / "lab_rules/__init__.py").write_text("")
    (project / "lab_rules/words.txt").write_text("kept")
    (project / "lab_helpers.py").write_text("SUFFIX = '!'")
    (project / "lab_rules/rows.py").write_text(
        "import importlib.resources, lab_helpers, yaml\nprint('hello')\n"
        "clean = importlib.resources.files('lab_rules').joinpath('words.txt').read_text()\n"
        "clean += lab_helpers.SUFFIX\n"
    )
    monkeypatch.syspath_prepend(project)
    config = load(project / "run.yaml", ["data.transform=lab_rules.rows:clean"]).config
    (project / "lab_helpers.py").write_text("SUFFIX = '?'")
    plugin = config.plugins["data.transform"]
    assert set(plugin.modules) == {"lab_rules", "lab_rules.rows", "lab_helpers"}
    assert plugin.load("") == "kept!"


def test_plugins_share_a_module_and_may_not_have_two_of_one_name(project, capsys):
    for folder, name in (("a", "one"), ("a", "two"), ("b", "three")):
        (project / folder).mkdir(exist_ok=True)
        (project / folder / "lab_state.py").write_text("SEEN = []")
        (project / folder / f"{name}.py").write_text("from lab_state import SEEN\nprint('hello')")

    def plugins(*files):
        named = ", ".join(f"'{project / file}.py:SEEN'" for file in files)
        return load(project / "run.yaml", [f"callbacks=[{named}]"]).config.plugins

    both = plugins("a/one", "a/two")
    assert both["callbacks.0"].load("") is both["callbacks.1"].load("")
    assert capsys.readouterr().out == ""
    with pytest.raises(InputError, match="would both be the module lab_state"):
        plugins("a/one", "b/three")
