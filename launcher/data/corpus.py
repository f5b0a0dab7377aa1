"""A corpus: read from its files, and tokenized into the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from launcher.data import passages, rows, sources, workers
from launcher.data.cache import ID, PASSAGE, Examples, Role
from launcher.data.cells import BadRow
from launcher.data.formats import Record
from launcher.data.passages import CorpusPassage
from launcher.data.retrieval_tokens import RetrievalEncoder
from launcher.data.tokens import Encoded, RowStats
from launcher.errors import InputError
from launcher.runs.plan import PinnedFile

_BATCH = 2**18


def read(files: Sequence[PinnedFile]) -> Iterator[CorpusPassage]:
    """All that are not empty, copies too."""
    for file in files:
        found = passages.with_lines(rows.records(file), file.columns, file.path)
        yield from (passage for _, passage in found if passage.text.strip())


def write(folder: Path, encoder: RetrievalEncoder, files: list[PinnedFile]) -> str:
    """Returns a note for the plan. The rows must be in the folder already."""
    tables, problems = [np.zeros(0, PASSAGE)], rows.BadRows()
    each: Any = _PassageEncoder(encoder, files)
    with (folder / "corpus.bin").open("wb") as ids:
        processes = workers.count(sources.text_size(files))
        for encoded in workers.encode(each, _batches(files), processes):
            for line, error in encoded.problems:
                problems.add(files[encoded.file], line, error)
            ids.write(encoded.ids.tobytes())
            tables.append(encoded.parts)
    problems.report()
    table = np.concatenate(tables)
    table["is_first"][np.unique(table["text"], return_index=True)[1]] = True
    table["is_first"] &= table["length"] > 0
    if not (count := int(table["is_first"].sum())):
        raise InputError(f"data.corpus: {files[0].path} has no passage.")
    np.save(folder / "corpus.npy", table)
    return f"Held-out queries search a corpus of {count:,} different passages{_own(folder, table)}."


def _own(folder: Path, table: np.ndarray) -> str:
    held_out = Examples(folder, "eval", [])
    parts = (part for number in range(len(held_out)) for part in held_out.parts(number))
    own = np.array(list({part.text for part in parts if part.role == Role.POSITIVE}), np.uint64)
    lacking = int((~np.isin(own, table["text"]) & ~np.isin(own, table["body"])).sum())
    return f", and {lacking:,} of their {len(own):,} positives that it lacks" * bool(lacking)


def _batches(files: list[PinnedFile]) -> Iterator[tuple[int, list[Record]]]:
    for number, file in enumerate(files):
        batch, size = [], 0
        for record in rows.records(file):
            batch.append(record)
            if (size := size + record.size + 64) > _BATCH:
                yield number, batch
                batch, size = [], 0
        yield number, batch


class _PassageEncoder:
    def __init__(self, encoder: RetrievalEncoder, files: list[PinnedFile]) -> None:
        self._encoder, self._files = encoder, files

    def encode(self, file: int, records: list[Record]) -> Encoded:
        found, problems, encoder = [], [], self._encoder
        for record in records:
            try:
                found.append(passages.parse(record.value, self._files[file].columns))
            except BadRow as error:
                problems.append((record.line, error))
        found = [one for one in found if one.text.strip()]
        sequences = encoder.alone("passage", [one.text for one in found])
        table = [
            (len(ids), encoder.passage_hash(one.text), encoder.passage_hash(one.body), False)
            for ids, one in zip(sequences, found, strict=True)
        ]
        ids = np.fromiter(chain.from_iterable(sequences), ID)
        return replace(
            Encoded.of(file, [], RowStats(), problems), ids=ids, parts=np.array(table, PASSAGE)
        )
