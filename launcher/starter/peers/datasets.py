"""A peer's datasets as sources, with their columns and their template."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from launcher.data import formats
from launcher.data.turns import speakers
from launcher.errors import InputError
from launcher.starter.draft import path_from
from launcher.starter.peers.experiment import Experiment
from launcher.starter.peers.settings import PeerConfig

RENAME = (
    "The launcher does not know these names of roles or fields. Rename them with data.transform."
)
_SAMPLE_ROWS, _SAMPLE_BYTES = 2000, 4 * 1024**2
_READ_UNASKED = ("input", "context", "system", "system_prompt", "history", "tools", "functions")
"""Columns that the launcher uses wherever it finds them, and a peer only when told to."""


@dataclass
class Dataset:
    name: str
    theirs: PeerConfig | None = None
    path: str | None = None
    """As the new config names it. None if it is not known."""
    local: Path | None = None
    options: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    """All that the peer reads, if that is known."""
    implied: tuple[str, ...] = ()
    """Further columns that both sides read wherever they find them."""
    usual: bool = True
    """Whether the launcher finds these columns by itself."""
    plain: bool = False
    """Whether its rows are documents, and not conversations."""
    template: str = ""
    """The peer's name for it, if the dataset has one of its own."""

    def place(self, run: Experiment, file: Path) -> None:
        self.path, self.local = path_from(run.folder, file), file

    def choose_split(self, key: str, default: str) -> None:
        assert self.theirs
        split = self.theirs.text(key, default)
        if self.local and not os.path.isdir(self.local):  # noqa: PTH112
            split = re.sub(r"^\w+", "train", split)  # A file has no other.
        if split != "train" or not self.local:
            self.options["split"] = split
        self.theirs.carry("the source's split", key)

    def sample(self, most: int | None = None) -> tuple[list[dict[str, Any]], float]:
        """Its first rows, and about how many it has. None if it is not at hand."""
        rows, size, total = [], 0, 0.0
        with suppress(InputError, OSError, ValueError):
            files = [self.local] if self.local else []
            if self.local and self.local.is_dir():
                files = sorted(self.local.rglob("*.*"))
            files = [
                one for one in files if one.is_file() and formats.suffix(one) in formats.SUFFIXES
            ]
            for record in islice(
                formats.read(files[0], _any_header) if files else (), _SAMPLE_ROWS
            ):
                if isinstance(record.value, dict):
                    rows.append(record.value)
                total = len(rows) / max(record.done, 1e-9) * len(files)
                if (size := size + record.size) > _SAMPLE_BYTES or len(rows) == most:
                    break
        return rows, min(total, most or total)


def _any_header(*_: Any) -> bool:
    return True


def knows_turns(role: str, content: str, names: Iterable[tuple[str, str]] = ()) -> bool:
    """Whether turns with these two fields are read, and each name as the role before it."""
    pairs = [("user", "user"), *names]
    return speakers([{role: name, content: ""} for _, name in pairs]) == [one for one, _ in pairs]


def write(run: Experiment, ours: str, datasets: list[Dataset], key: str, missing: str) -> None:
    """Write `data.train` or `data.eval`. `missing` says why a dataset may have no path."""
    ignored = run.value("data.ignore_columns") or []
    sources: list[Any] = []
    for one in datasets:
        source = {"path": one.path or "FILL_IN", **one.options}
        if ours == "data.train" and source.get("split") == "train":
            del source["split"]
        if one.columns and (not one.usual or {*ignored} & {*one.columns.values()}):
            source["columns"] = one.columns
        sources.append(source if len(source) > 1 else source["path"])
    value = sources[0] if len(sources) == 1 else sources
    unknown = ", ".join(one.name for one in datasets if not one.path)
    if unknown or not datasets:
        todo = f"Name the files of {unknown}. {missing}" if unknown else "Name your data."
        run.theirs.lose(f"{ours} is left to fill in. {missing}", key)
        run.leave_open(ours, todo, value or "FILL_IN")
        return
    run.put(ours, value, key)
    if lost := [name for one in datasets if one.theirs for name in one.theirs.lost()]:
        run.mark(ours, f"The rows may be read otherwise, since this is lost: {', '.join(lost)}.")
    for file in (one.local for one in datasets if one.local):
        if file.is_file() and formats.suffix(file) not in formats.SUFFIXES:
            run.mark(ours, f"The launcher cannot read {file.name}. Save its rows as JSONL.")
    if ours == "data.eval":
        run.put("data.train_on_eval", True, comment="they do not leave out rows that are in both")


def ignore_unread_columns(run: Experiment, datasets: list[Dataset]) -> None:
    unread = {
        name: None
        for one in datasets
        for row in (one.sample(50)[0] if one.columns else ())
        for name in _READ_UNASKED
        if row.get(name) and name not in (*one.columns.values(), *one.implied)
    }
    if unread:
        run.put("data.ignore_columns", [*unread], comment=f"{run.peer} does not read these")


def template(run: Experiment, name: str, same: dict[str, str], *keys: str) -> None:
    """`same` has our names for theirs. Their other templates copy those of model families."""
    if name in same:
        run.put("data.template", same[name], *keys)
    elif name in ("", "tokenizer_default"):
        run.theirs.carry("the model's own chat template", *keys)
    elif _is_of_family(str(run.value("model.name")), name):
        run.put("data.template", None, *keys, comment=f"the model's own, which {name} copies")
    else:
        run.theirs.lose(f"The launcher has no template named {name}.", *keys)
        run.mark(
            "data.template",
            f"null is the model's own template. If that is not {name}, name a Jinja file.",
        )


def _is_of_family(model: str, template: str) -> bool:
    """By the start of its name, since DeepSeek-R1-Distill-Qwen is no Qwen. A base may have none."""
    words = re.findall(r"[a-z]+|\d+", model.rstrip("/").rpartition("/")[2].lower())
    family = re.match(r"[a-z]+", template.replace("mllama", "llama"))
    begins = family and "".join(words).removeprefix("meta").startswith(family[0])
    return bool(begins) and not {"base", "pt"} & {*words}
