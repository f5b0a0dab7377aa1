"""What a sample of the rows shows: their task, their columns, their prompts and their lengths."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from launcher.artifacts.pinned import PinnedModel
from launcher.config.data import COLUMNS
from launcher.config.schema import Config
from launcher.data import (
    columns,
    formats,
    labels,
    meanings,
    preferences,
    retrieval,
    rows,
    shapes,
    sources,
)
from launcher.data.cells import BadRow, UnknownColumns, fold
from launcher.data.encoders import encoder_for
from launcher.data.formats import Record
from launcher.data.prompts import prompt_hash
from launcher.data.questions import PromptRow
from launcher.data.reader import Reader
from launcher.data.selection import is_hub_name
from launcher.data.tokens import RowStats
from launcher.errors import InputError
from launcher.runs.plan import PinnedData

MOST_ROWS = 20_000
_MOST_READ = 64 * 2**20
_MOST_TOKENIZED = 2**19
"""Characters of the largest rows, which are those that decide `max_length`."""
_FEWEST_TOKENIZED = 8
_CHARACTERS_A_TOKEN = 3
"""For a guess. English has about 4, and code and figures fewer."""


@dataclass
class RowSurvey:
    whole: bool = True
    """Whether every row was read."""
    hashes: list[tuple[int, int]] = field(default_factory=list)
    """Of each good training row: its own, and its prompt's."""
    rows: int = 0
    """The good ones of both splits."""
    texts: int = 0
    """Those that are plain text."""
    answered: int = 0
    """Those that are questions with an answer to compare with."""
    largest: list[tuple[int, int, int, Record]] = field(default_factory=list)
    """A heap of the size in bytes, a serial number, the file's number and the record."""
    objection: UnknownColumns | None = None
    problems: list[str] = field(default_factory=list)
    """The other rows that `check` refuses, each with its place."""
    warnings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Lengths:
    longest: int
    too_long: int = 0
    """At least so many rows have more tokens than the model takes."""
    all_too_long: bool = False
    """Whether that holds for every row that was tokenized."""
    lacks_template: bool = False


def pinned(config: Config) -> PinnedData:
    """The files as far as they are surveyed."""
    limited = config.data.model_copy(update={"max_rows": MOST_ROWS})
    return sources.locate(config.model_copy(update={"data": limited}))


def with_held_out(config: Config) -> PinnedData | None:
    """If the source, which is `data.eval` too, has a validation or test split of its own."""
    [source] = config.data.sources("eval")
    if Path(source.path).is_dir() or is_hub_name(source.path):
        with suppress(InputError):
            found = pinned(config)
            if len({file.path for file in found.files}) == len(found.files):
                return found
    return None


def read_as(config: Config, data: PinnedData) -> PinnedData:
    """The same files for another task or other columns, without hashing them again."""
    how = {"task": config.task.name, "columns": config.data.columns}
    return data.model_copy(update={"files": [file.model_copy(update=how) for file in data.files]})


def task_of(data: PinnedData, retriever: str | None) -> str:
    """`retriever` is the task that the model was made for, unless it is a language model."""
    kinds = (shapes, preferences, retrieval, labels)
    every = formats.read(data.files[0].path, lambda row: any(k.is_header(row, {}) for k in kinds))
    first: dict[str, Any] = next((r.value for r in every if isinstance(r.value, dict)), {})
    first = {name: cell for name, cell in first.items() if cell is not None}
    if preferences.is_header(first, {}):
        return "reward" if retriever == "reranker" else retriever or "dpo"
    if _has_classes(first):
        return "classification"
    if retriever:
        return retriever
    # For a language model, a question with only its answer is one to learn to answer.
    others = [name for name in first if fold(name) != "answer"]
    has_negative = columns.find(others, {"neg": ("neg", "negative", "negatives", "negative_1")}, {})
    if retrieval.is_header(first if has_negative else others, {}):
        return "reranker" if retrieval.has_labels(first) else "embedding"
    return "sft"


def _has_classes(row: dict[str, Any]) -> bool:
    """A score beside a text, or a category beside an answer, may only describe the row."""
    if not labels.is_header(row, {}) or retrieval.is_header(row, {}):
        return False
    is_answered = columns.find(row, COLUMNS, {}).keys() & {"messages", "completion"}
    return not is_answered and any("class" in meanings.of_name(name) for name in row)


def of(config: Config, data: PinnedData) -> RowSurvey:
    found, serial, kept = RowSurvey(), count(), 0
    for number, reader, record in _sample(config, data, found):
        file = data.files[number]
        try:
            row = reader.parse(record)
        except UnknownColumns as error:
            found.objection = found.objection or error
            continue
        except BadRow as error:
            found.problems.append(f"{file.path.name}:{record.line}: {error}")
            continue
        found.rows += 1
        found.texts += isinstance(row, str)
        found.answered += isinstance(row, PromptRow) and row.expected is not None
        if file.side == "train":
            found.hashes.append((reader.hashes(row)[0], prompt_hash(row)))
        kept += (size := _size(row))
        heapq.heappush(found.largest, (size, next(serial), number, record))
        while kept > _MOST_TOKENIZED and len(found.largest) > _FEWEST_TOKENIZED:
            kept -= heapq.heappop(found.largest)[0]
    return found


def _sample(
    config: Config, data: PinnedData, found: RowSurvey
) -> Iterator[tuple[int, Reader, Record]]:
    for side in ("train", "eval"):
        size, seen = 0, 0
        for number, file in enumerate(data.files):
            reader = Reader(config, file)
            for record in rows.records(file) if file.side == side else ():
                yield number, reader, record
                size, seen = size + record.size, seen + 1
                if size > _MOST_READ or seen == MOST_ROWS:
                    found.whole = False
                    break
            found.warnings |= reader.ledger.warnings
            if size > _MOST_READ:
                break


def _size(row: Any) -> int:
    """The bytes of its longest sequence, with some for a template's words around each turn."""
    if isinstance(row, preferences.Preference):
        return max(map(_size, row))
    if isinstance(row, PromptRow):
        return _size(row.asked)
    if isinstance(row, labels.LabelledText):
        return sum(map(_size, row.text))
    if isinstance(row, shapes.Conversation):
        return sum(_size(text) + 32 for text in row.texts)
    if isinstance(row, retrieval.Query):
        return _size(row.text) + max(_size(one.text) for one in row.positives + row.negatives)
    return len(row.encode(errors="replace"))


def guessed(found: RowSurvey) -> Lengths:
    return Lengths(max((size for size, *_ in found.largest), default=0) // _CHARACTERS_A_TOKEN)


def measured(config: Config, model: PinnedModel, data: PinnedData, found: RowSurvey) -> Lengths:
    """As training would tokenize the largest rows. Adds those that it refuses to `problems`."""
    cutting = config.data.model_copy(update={"long_rows": "truncate"})
    encoder = encoder_for(config.model_copy(update={"data": cutting}), model, data)
    by_file: dict[int, list[Record]] = defaultdict(list)
    for *_, number, record in sorted(found.largest, key=lambda entry: entry[1]):
        by_file[number].append(record)
    report = RowStats()
    for number, records in by_file.items():
        encoded = encoder.encode(number, records)
        report.add(encoded.report)
        name = data.files[number].path.name
        found.problems += [f"{name}:{line}: {error}" for line, error in encoded.problems]
    too_long = report.truncated.count + report.cut_off.count + report.made_equal.count
    return Lengths(
        report.longest,
        too_long,
        all_too_long=too_long >= len(found.largest) > 0,
        lacks_template="chat" in report.kinds and not encoder.tokenizer.chat_template,
    )
