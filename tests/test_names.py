"""The source uses the field's words, and one name for one class."""

import ast
import re
from collections import defaultdict

import pytest

from tests.driver import ROOT

PACKAGE = ROOT / "launcher"

USE_INSTEAD = {
    "slopes?": "gradient",
    "common beginnings?": "shared prefix",
    "pulses?": "heartbeat",
    "data sets?": "dataset",
    "lean(er|est)?": "fused",
    "shortcuts?": "optimization",
    "proofs?": "verification",
    "doubt(s|ed|ful)?": "warning",
    "in vain": "without progress",
    "first values": "initial values",
    "tick(s|er)?(?! import)(?<!n ticks)": "retrain",  # Matplotlib's are spared.
    "again to continue": "again to resume",
}


def as_words(line):
    """With identifiers taken apart."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", line).lower()


@pytest.fixture(scope="module")
def lines():
    """Migrations are left out, since they have to name what earlier releases stored."""
    files = [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.html"), *ROOT.glob("benchmarks/*.py")]
    return {
        f"{path.relative_to(ROOT)}:{number}": as_words(line)
        for path in files
        if path.parent.name != "migrations"
        for number, line in enumerate([str(path.relative_to(ROOT)), *path.read_text().splitlines()])
    }


@pytest.mark.parametrize(("private", "usual"), USE_INSTEAD.items())
def test_the_source_uses_the_fields_words(lines, private, usual):
    pattern = re.compile(rf"\b{private}\b")
    found = [place for place, words in lines.items() if pattern.search(words)]
    assert not found, f'Write "{usual}".'


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert "Config" in places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
