"""Parses a file's records as its task's rows. Each row that is checked or trained comes here."""

from pkgutil import resolve_name
from typing import Any

from launcher.config.schema import Config
from launcher.config.task_types import BUILT_IN
from launcher.data import formats
from launcher.data.cells import BadRow, UnknownColumns
from launcher.data.formats import Record
from launcher.data.ledger import Ledger
from launcher.data.prompts import prompt_hash
from launcher.data.transform import TransformFailure
from launcher.runs.plan import PinnedFile


class Reader:
    def __init__(self, config: Config, file: PinnedFile) -> None:
        self._config, self._file = config, file
        self._shapes = resolve_name(config.task.row_format)
        self._by_prompt = config.data.split_by == "prompt"
        self.ledger = Ledger(config.data.ignore_columns)

    def parse(self, record: Record) -> Any:
        """The row in its task's own form. Raises `BadRow`."""
        if isinstance(record.value, TransformFailure):
            raise UnknownColumns(record.value.reason)  # Said once, however many rows it fails on.
        try:
            return self._parse(record)
        except BadRow as error:
            if self._file.transformed and isinstance(record.value, dict):
                raise type(error)(f"after data.transform, {error}") from None
            raise

    def _parse(self, record: Record) -> Any:
        try:
            row = self._config.task.parse_row(self._config, self._file, record.value, self.ledger)
        except UnknownColumns:
            self._refuse_other_shape(record.value)
            raise
        # Parquet and Arrow rows come whole, and may be large for columns that are not used.
        if record.size > formats.MAX_ROW and len(str(row)) > formats.MAX_ROW:
            raise BadRow(formats.TOO_LARGE)
        return row

    def hashes(self, row: Any) -> tuple[int, int]:
        """The row's own, and the one that decides its split."""
        own = self._shapes.content_hash(row)
        return own, prompt_hash(row) if self._by_prompt else own

    def _refuse_other_shape(self, record: dict[str, Any]) -> None:
        """Where no setting of `data.columns` would help, say what does."""
        columns, is_header = self._file.columns, self._shapes.is_header
        if self._config.task.is_custom or is_header(record, columns):
            return
        for name, cell in record.items():
            first = cell[0] if isinstance(cell, list) and cell else None
            if (
                isinstance(first, dict)
                and is_header(first, columns)
                and not {"role", "from", "type"} & first.keys()
            ):
                raise UnknownColumns(
                    f'the rows seem to be inside "{name[:40]}". Save that list alone.'
                ) from None
        tasks = [
            name
            for name, spec in BUILT_IN.items()
            if spec.has_telling_columns and resolve_name(spec.row_format).is_header(record, {})
        ]
        if tasks and not columns:
            raise UnknownColumns(
                f"these are rows for task.type {' or '.join(tasks)}, but that is {self._file.task}."
            ) from None
