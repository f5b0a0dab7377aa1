from pathlib import Path

from launcher.config import reference
from launcher.config.schema import Config
from launcher.config.shapes import Shape

DOCS = Path(__file__).parents[2] / "docs"


def test_the_docs_describe_todays_schema():
    stale = [path.name for path, text in reference.files(DOCS).items() if path.read_text() != text]
    assert not stale, "run: python -m launcher.config.reference"


def test_every_key_is_in_the_reference():
    page = reference.files(DOCS)[DOCS / "config.md"]
    names = {key.rpartition(".")[2] for key in Shape.of(Config).dotted_keys()}
    assert len(names) > 50
    assert not [name for name in names if f"| `{name}` |" not in page]
