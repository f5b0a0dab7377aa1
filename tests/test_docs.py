"""The manual stays true: its tutorial runs, its links resolve, and its errors exist."""

import ast
import contextlib
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pytest

from tests.driver import ROOT
from tests.safety.commands import Done, launch

TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [
    *(ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")),
    *sorted((ROOT / "docs").rglob("*.md")),
]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
NUMBER = r"\d+(?:[.,:]\d+)*(?:e-\d+)?"

MODEL, CLONE, FOLDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "~/launcher", "/home/you/heron"
"""As the tutorial names them."""
ONLY_THE_REAL_MODEL = re.compile(r"^Model |^<\|im_start\|>system|SmolLM|^On Heron|^train  step")
"""Lines that a tiny model does not give. It may finish before its progress is first shown."""


class Command(NamedTuple):
    text: str
    shown: list[str]
    """The lines that the page shows as its output."""


def tutorial_commands(on_cluster):
    """Those of the page's `console` blocks, before or after it moves to a cluster."""
    parts = TUTORIAL.read_text().split("\n## Move to a cluster\n")
    assert len(parts) == 2
    commands = []
    for language, block in FENCE.findall(parts[on_cluster]):
        if language == "console":
            for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                text, *shown = entry.splitlines()
                commands.append(Command(text, [line for line in shown if line.strip()]))
    return commands


def write_tutorial_files(folder, model):
    """Each block that starts with a file's name in a comment."""
    for _, block in FENCE.findall(TUTORIAL.read_text()):
        if name := re.match(r"# (\w+\.(?:yaml|py))\n", block):
            (folder / name[1]).write_text(block.replace(MODEL, str(model)))


def in_shell(folder, text):
    launcher = f'launcher() {{ {shlex.quote(sys.executable)} -m launcher "$@"; }}'
    script = f"{launcher}\n{text.replace(CLONE, shlex.quote(str(ROOT)))}"
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=env, capture_output=True, text=True, timeout=1200
    )
    return Done(text, done.returncode, done.stdout, done.stderr)


def forked(folder, text, cluster=None):
    """Like `in_shell`, but without waiting for torch to be imported."""
    program, *words = shlex.split(text, comments=True)
    if program == "launcher":
        cache = {"HF_HOME": str(folder / "hf"), "XDG_STATE_HOME": str(folder / "xdg")}
        return launch(folder, words, env=os.environ | cache, cluster=cluster)
    if program != "python":
        return in_shell(folder, text)
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as out:
        runpy.run_path(words[0], run_name="__main__")
    return Done(text, 0, out.getvalue(), "")


def assert_prints(command, done, folder, real_model=False):
    """Each line that the page shows was printed, but for its numbers and what `...` stands for."""
    fails = any(line.startswith("error:") for line in command.shown)
    assert done.code == (2 if fails else 0), done
    printed = " ".join((done.out + done.err).replace(str(folder), FOLDER).split())
    for line in command.shown:
        if real_model or not ONLY_THE_REAL_MODEL.search(line):
            pattern = ".*".join(
                NUMBER.join(map(re.escape, re.split(NUMBER, " ".join(part.split()))))
                for part in line.split("...")
            )
            assert re.search(pattern, printed), f"The tutorial shows {line!r}, but {done}"


@pytest.mark.ranks
def test_the_tutorial_runs_on_a_tiny_model(tmp_path, llama):
    write_tutorial_files(tmp_path, llama)
    for command in tutorial_commands(on_cluster=False):
        assert_prints(command, forked(tmp_path, command.text), tmp_path)
    assert (tmp_path / "runs/heron/report.html").exists()


@pytest.mark.slow
def test_the_tutorial_runs_as_written(tmp_path):
    write_tutorial_files(tmp_path, MODEL)
    for command in tutorial_commands(on_cluster=False):
        assert_prints(command, in_shell(tmp_path, command.text), tmp_path, real_model=True)
    assert (tmp_path / "runs/heron/report.html").exists()


@pytest.mark.slurm
@pytest.mark.parametrize("to_the_end", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_tutorial_moves_to_a_cluster(tmp_path, llama, cluster, to_the_end):
    write_tutorial_files(tmp_path, llama)
    copy, *_ = tutorial_commands(on_cluster=False)
    assert_prints(copy, in_shell(tmp_path, copy.text), tmp_path)
    dry_run, *others = tutorial_commands(on_cluster=True)
    assert_prints(dry_run, forked(tmp_path, dry_run.text, cluster), tmp_path)
    assert not (tmp_path / "runs").exists()

    # The test cluster's GPUs do not exist.
    config = tmp_path / "cluster.yaml"
    config.write_text(re.sub(r" *gpus_per_node:.*\n", "", config.read_text()))
    for command in others:
        if to_the_end or "--follow" not in command.text:
            assert_prints(command, forked(tmp_path, command.text, cluster), tmp_path)
    status = forked(tmp_path, "launcher status runs/heron-cluster", cluster)
    assert re.search(rf"state +{'completed' if to_the_end else 'stopped'}", status.out), status


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    found = set()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading).strip().lower()
        anchor = first = re.sub(r"[^\w\- ]", "", text).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{first}-{repeats}"
        found.add(anchor)
    return found


def links(page):
    """The relative ones, each as written, as a path and as an anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"\w+:", link):
            path, _, anchor = unquote(link).partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = [
        link
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    linked = {target for _, target, _ in links(readme)}
    assert not [page.name for page in others if page.resolve() not in linked]


def texts_in_the_source():
    """Its strings but for docstrings. The parser has joined those that span several lines."""
    for path in (ROOT / "launcher").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                yield str(node.value)


def test_the_errors_in_troubleshooting_occur_in_the_source():
    headings = re.findall(r"^### (.*)", prose(ROOT / "docs/troubleshooting.md"), re.MULTILINE)
    quoted = re.findall(r"`(.+?)`", "\n".join(headings))
    source = "\n".join(texts_in_the_source())
    assert quoted
    assert not [text for text in quoted if text not in source]
