"""Applies `data.transform`, the user's function from a raw row to the rows that stand for it."""

import copy
import datetime
import math
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import xxhash

from launcher.data import formats
from launcher.data.formats import Record, Unreadable
from launcher.errors import InputError
from launcher.plugins import Plugin

KEY = "data.transform"
_CALLED_TWICE = 64
"""That many rows at the start of each file show whether the function depends on the row alone."""
_CELLS = (str, int, float, bytes, Decimal, UUID, datetime.date, datetime.time, datetime.timedelta)


class TransformFailure(NamedTuple):
    """Takes the place of a record's value, so that it is reported as any bad row is."""

    reason: str


class Transform:
    """For one pass over one file."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin, self._function = plugin, plugin.function(KEY, "row")
        self._seen = 0

    def __call__(self, record: Record) -> list[Record]:
        if not isinstance(record.value, dict):  # The reader says what is wrong with it.
            return [record]
        self._seen += 1
        again = copy.deepcopy(record.value) if self._seen <= _CALLED_TWICE else None
        try:
            rows = self._rows(record.value)
            if again is not None and self._rows(again) != rows:
                raise self._refusal(
                    "gave two different results for this row. Rows are read several times, so the "
                    "result must depend on the row alone. Keep no state between calls, and draw "
                    "from the functions of `random` or `numpy.random`, which are seeded by the row."
                )
        except InputError as error:
            return [record._replace(value=TransformFailure(error.problems[0]))]
        return [record._replace(value=row, size=len(str(row))) for row in rows]

    def _rows(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        with seeded_by(row), self._plugin.running(KEY):
            result = self._function(row)
        rows = [] if result is None else result if isinstance(result, list) else [result]
        for one in rows:
            if not isinstance(one, dict):
                raise self._refusal(
                    "must return a dict, a list of dicts or None, but returned "
                    f"{'a list that holds ' * (one is not result)}{type(one).__name__}."
                )
        try:
            return [self._plain(one) for one in rows]
        except RecursionError:
            raise self._refusal("returned a row that holds itself.") from None

    def _plain(self, value: Any) -> Any:
        """A copy with only such values as a file could hold."""
        if isinstance(value, float) and not math.isfinite(value):
            return None
        if value is None or isinstance(value, (*_CELLS, Unreadable)):
            return value
        if isinstance(value, dict):
            if odd := [key for key in value if not isinstance(key, str)]:
                raise self._refusal(f"returned the key {odd[0]!r}, but a column's name is text.")
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(item) for item in value]
        if hasattr(value, "tolist"):  # Of numpy, pandas or torch.
            return self._plain(value.tolist())
        raise self._refusal(
            f"returned a row that holds a {type(value).__name__}. Use text, numbers, lists and "
            "dicts."
        )

    def _refusal(self, problem: str) -> InputError:
        return InputError(self._plugin.says(KEY, problem))


@contextmanager
def seeded_by(row: dict[str, Any]) -> Iterator[None]:
    """For a user's code. By content, so that a row draws the same wherever it lies in a file."""
    import numpy as np  # Rows without a transform are checked before numpy is needed.

    seed = xxhash.xxh32_intdigest(formats.dumps(row).encode(errors="surrogatepass"))
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with redirect_stdout(sys.stderr):  # What it prints must not spoil --json.
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
