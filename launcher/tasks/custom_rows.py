"""Reads and tokenizes rows for a user's task."""

import copy
import json
import math
from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from launcher.artifacts.kinds import max_length
from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.data.cache import Part, Role
from launcher.data.cells import BadRow, UnknownColumns
from launcher.data.formats import Record
from launcher.data.ledger import Ledger
from launcher.data.reader import Reader
from launcher.data.tokenizer import load_tokenizer, new_token_ids
from launcher.data.tokens import Encoded, RowStats, Sequences, limit_in_words, too_long
from launcher.data.transform import seeded_by
from launcher.errors import InputError
from launcher.extend import TokenSequence
from launcher.runs.plan import PinnedData
from launcher.tasks.custom_code import KEY, UserTask


class CustomRow(NamedTuple):
    text: Any
    """What decides its split."""
    cells: dict[str, Any]


def is_header(names: Iterable[str], columns: dict[str, str]) -> bool:
    """No names are known."""
    return False


def parse(config: Config, value: Any, ledger: Ledger) -> CustomRow:
    user, cells = UserTask.of(config), ledger.open(value, {})
    return CustomRow(_called(user, user.task.prompt, copy.deepcopy(cells)), cells)


def content_hash(row: CustomRow) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(row.cells, sort_keys=True, default=str).encode())


def _called(user: UserTask, method: Callable[..., Any], row: dict[str, Any], *more: Any) -> Any:
    """The user's `BadRow` stays what it is. Any other exception is said once, with their line."""
    try:
        with seeded_by(row), user.plugin.running(KEY):
            try:
                return method(row, *more)
            except BadRow as error:
                reason = str(error)
    except InputError as error:
        raise UnknownColumns(error.problems[0]) from None
    raise BadRow(reason)


class _WatchedRow(dict[str, Any]):
    """Notes which columns were read, so that the plan can name the others."""

    def __init__(self, cells: dict[str, Any]) -> None:
        super().__init__(copy.deepcopy(cells))
        self.unread = set(cells)

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        self.unread.discard(name)
        return super().pop(name, *default)

    def __iter__(self) -> Iterator[str]:
        """With this defined, `**row` and `dict(row)` go through `__getitem__`."""
        return super().__iter__()

    def items(self) -> Any:
        self.unread.clear()
        return super().items()

    def values(self) -> Any:
        self.unread.clear()
        return super().values()


class CustomEncoder:
    def __init__(self, config: Config, model: PinnedModel, data: PinnedData) -> None:
        self._config, self._files, self._user = config, data.files, UserTask.of(config)
        self.tokenizer = load_tokenizer(config, model, data)
        self.new_token_ids = new_token_ids(self.tokenizer, config, model, data)
        self.max_length = max_length(config, model)
        self.limit = limit_in_words(config, self.max_length)
        self.warnings: list[str] = []
        self._vocabulary = len(self.tokenizer)

    def notes(self, kinds: set[str]) -> list[str]:
        return [f"Rows are turned into tokens by {self._user.plugin.name}.encode."]

    def stop_token_ids(self, kinds: set[str]) -> list[int]:
        return [self.tokenizer.eos_token_id] * ("end token" in kinds)

    def save(self, folder: Path, kinds: set[str]) -> None:
        self.tokenizer.save_pretrained(folder)

    def encode(self, file: int, records: list[Record]) -> Encoded:
        reader = Reader(self._config, self._files[file])
        report, rows, problems = RowStats(unused=reader.ledger.unused), [], []
        for record in records:
            try:
                row = reader.parse(record)
                parts = self._kept(self._parts(row.cells, report), report, (file, record.line))
            except BadRow as error:
                problems.append((record.line, error))
                continue
            if parts:
                labels = np.concatenate([part.ids[part.mask] for part in parts])
                if self.tokenizer.eos_token_id in labels:
                    report.kinds.add("end token")
                size = sum(len(part.ids) for part in parts)
                report.largest_sample = max(report.largest_sample, size)
                rows.append(Sequences(record.line, reader.hashes(row), len(labels), parts))
        return Encoded.of(file, rows, report, problems)

    def _parts(self, cells: dict[str, Any], report: RowStats) -> list[Part]:
        row = _WatchedRow(cells)

        def encode(_: dict[str, Any]) -> Any:
            return self._user.task.encode(row, self.tokenizer)

        result = _called(self._user, encode, cells)
        sequences = result if isinstance(result, list) else [result]
        if sequences:
            report.unused |= row.unread
        return [self._part(sequence) for sequence in sequences]

    def _part(self, sequence: Any) -> Part:
        if not isinstance(sequence, TokenSequence):
            found = type(sequence).__name__
            raise self._refusal(f"must return a TokenSequence or a list of them, not {found}.")
        try:
            ids, mask = np.asarray(sequence.ids), np.asarray(sequence.loss_mask)
        except (TypeError, ValueError):
            ids = mask = np.zeros(())
        if ids.ndim != 1 or ids.shape != mask.shape:
            raise self._refusal("must give ids and loss_mask as flat lists of the same length.")
        if not np.isin(mask, (0, 1)).all():
            raise self._refusal("must give a loss_mask of True and False.")
        if len(ids) and (
            ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < self._vocabulary
        ):
            raise self._refusal(f"must give ids as whole numbers from 0 to {self._vocabulary - 1}.")
        if mask[:1].any():
            raise self._refusal(
                "has a sequence's first token in its loss_mask, but nothing comes before that "
                "token to predict it from."
            )
        target = sequence.target
        if not (isinstance(target, Real | np.bool_) and math.fabs(target) < 1e38):
            raise self._refusal(f"must give a finite number as target, not {repr(target)[:40]}.")
        return Part(ids, mask.astype(np.bool_), Role.SEQUENCE, float(target))

    def _kept(self, parts: list[Part], report: RowStats, place: tuple[int, int]) -> list[Part]:
        """All of the row's sequences, or none."""
        if not (parts and all(part.mask.any() for part in parts)):
            report.unanswered.add(place)
            return []
        limit, length = self.max_length, max(len(part.ids) for part in parts)
        report.longest = max(report.longest, length)
        if length <= limit:
            return parts
        if self._config.long_rows == "refuse":
            raise too_long(self._config, length, limit)
        cut = [part._replace(ids=part.ids[:limit], mask=part.mask[:limit]) for part in parts]
        if self._config.long_rows == "drop":
            report.dropped.add(place)
        elif not all(part.mask.any() for part in cut):
            report.cut_off.add(place)
        else:
            report.truncated.add(place)
            return cut
        return []

    def _refusal(self, problem: str) -> UnknownColumns:
        return UnknownColumns(self._user.plugin.says(KEY, problem, "encode"))
