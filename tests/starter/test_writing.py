import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from launcher.config import tree
from launcher.errors import InputError
from launcher.starter import writing
from launcher.starter.draft import Draft, Fate, Line, path_from

TEXTS = [
    *("", "null", "No", "007", "1e3", "4:00:00", "*.jsonl", "a: b # c", "{x}", "- a", "!tag", "~"),
    *(
        "a\nslurm: {}",
        "a\rb: 1",
        "a\x85b: 1",
        "a\u2028b: 1",
        "\x1b[2J\x7f",
        "é 🙂 \\ \"'",
        "\ufeff",
    ),
]


@pytest.mark.parametrize("text", TEXTS)
def test_text_stays_text_in_values_and_comments(text):
    value = {"list": [text] * 30, text: 1e-5}
    lines = [
        Line("a.b", text, comment=text, todo=text),
        Line("a.c.d", value),
        Line("a.e", [text] * 60),
        Line("a.off", text, off=True),
        Line("unused.f", [text] * 60, text, text, off=True),
    ]
    written = writing.render(Draft(text, lines, [Fate(text, "lost", text)]))
    expected = {"a": {"b": text, "c": {"d": value}, "e": [text] * 60}}
    assert tree.parse(written, "run.yaml", []).plain() == yaml.safe_load(written) == expected


def test_a_commented_section_is_valid_once_uncommented():
    written = writing.render(Draft("", [Line("slurm.nodes", 2, "of 4", "Look.", off=True)]))
    assert yaml.safe_load(written) is None
    plain = "\n".join(line.removeprefix("# ") for line in written.splitlines())
    assert yaml.safe_load(plain) == {"slurm": {"nodes": 2}}


@pytest.mark.parametrize("has_links", [True, False])
def test_one_of_many_writers_wins_and_no_link_is_followed(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError

    def write(text, name="run.yaml"):
        try:
            writing.write_new(tmp_path / name, text)
        except InputError as error:
            return "exists" not in str(error) and error
        return text

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    with ThreadPoolExecutor(8) as pool:
        [winner] = filter(None, pool.map(write, "abcdefgh"))
    assert (tmp_path / "run.yaml").read_text() == winner
    (tmp_path / "link.yaml").symlink_to("nowhere.yaml")
    assert not write("a", "link.yaml")
    assert {path.name for path in tmp_path.iterdir()} == {"run.yaml", "link.yaml"}


def test_a_path_holds_from_a_folder_behind_a_link(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scratch/deep").mkdir(parents=True)
    (tmp_path / "configs").symlink_to("scratch/deep")
    assert path_from(tmp_path / "configs", "rows.jsonl") == "../../rows.jsonl"
    assert path_from(tmp_path, "configs/../rows.jsonl") == "./scratch/rows.jsonl"
