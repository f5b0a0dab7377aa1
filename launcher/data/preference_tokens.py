"""Tokenizes a preference as its two conversations, each as supervised fine-tuning would."""

import numpy as np

from launcher.data import preferences
from launcher.data.cache import Part, Role
from launcher.data.cells import BadRow
from launcher.data.formats import Record
from launcher.data.reader import Reader
from launcher.data.tokens import Encoded, Encoder, Report, Sequences, Tally


class PreferenceEncoder(Encoder):
    def encode(self, file: int, records: list[Record]) -> Encoded:
        reader = Reader(self._config, self._files[file])
        report, rows, problems = Report(unused=reader.ledger.unused), [], []
        for record in records:
            try:
                row = reader.parse(record)
                parts = self._parts(row, report, (file, record.line))
            except BadRow as error:
                problems.append((record.line, error))
                continue
            if parts:
                labels = sum(int(part.marks.sum()) for part in parts)
                rows.append(Sequences(record.line, preferences.content_hash(row), labels, parts))
        return Encoded.of(file, rows, report, problems)

    def _parts(
        self, row: preferences.Preference, report: Report, place: tuple[int, int]
    ) -> list[Part]:
        """Both sequences, or none if either is left out."""
        own = Report()
        parts: list[Part] = []
        for role, side in zip((Role.CHOSEN, Role.REJECTED), row, strict=True):
            fitted, text = self._render(side, own)
            encoded = self.tokenizer([text], add_special_tokens=False, verbose=False)
            ids, encoding = encoded["input_ids"][0], encoded.encodings and encoded.encodings[0]
            marks = self._keep(fitted, text, len(ids), encoding, own, place)
            if marks is None:
                own.truncated, own.unreasoned, parts = Tally(), Tally(), []
                break
            parts.append(Part(np.array(ids[: len(marks)]), marks, role))
        own.truncated.count = min(own.truncated.count, 1)
        own.unreasoned.count = min(own.unreasoned.count, 1)
        own.largest_piece = sum(len(part.ids) for part in parts)
        report.add(own)
        return parts
