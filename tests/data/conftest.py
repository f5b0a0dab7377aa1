import itertools

import pytest

from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.data import cache_key, prepare, rows, shapes
from tests import tiny


class Bench:
    """The data's part of a run, on a tokenizer with one token per byte."""

    def __init__(self, folder):
        self.folder = folder
        self.new_tokens = []
        self._names = itertools.count()
        self.model = PinnedModel(name="tiny", revision=None, path=folder / "none", fingerprint="")

    def use(self, tokenizer):
        path = self.folder / f"model{next(self._names)}"
        tokenizer.save_pretrained(path)
        (path / "config.json").write_text("{}")
        self.model = self.model.model_copy(update={"path": path})

    def file(self, content, name=None):
        path = self.folder / (name or f"rows{next(self._names)}.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            return str(tiny.write_jsonl(path, content))
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    def pin(self, train, task="sft", **data):
        config = Config(
            output=self.folder / "run",
            task={"type": task},
            model={"name": "tiny", "new_tokens": self.new_tokens},
            data={"train": train, "cache": self.folder / "cache", **data},
        )
        return config, self.model, cache_key.pin(config, self.model)

    def check(self, train, **data):
        config, _, pinned = self.pin(train, **data)
        return rows.check_rows(config, pinned)

    def rows(self, train, **data):
        """The text of each turn of each row."""
        self.check(train, **data)
        parsed = [
            shapes.parse(record.value, file.columns)
            for file in self.pin(train, **data)[2].files
            for record in rows.records(file)
        ]
        return [r if isinstance(r, str) else [m["content"] for m in r.messages] for r in parsed]

    def prepare(self, train, **data):
        return prepare.prepare(*self._ready(train, data))

    def summarize(self, train, **data):
        return prepare.summarize(*self._ready(train, data))

    def _ready(self, train, data):
        if not self.model.path.exists():
            self.use(tiny.tokenizer())
        return self.pin(train, **data)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
