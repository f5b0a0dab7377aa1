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
                parts = self._parts(row, record, report, (file, record.line))
            except BadRow as error:
                problems.append((record.line, error))
                continue
            if parts:
                labels = sum(int(part.marks.sum()) for part in parts)
                rows.append(Sequences(record.line, preferences.content_hash(row), labels, parts))
        return Encoded.of(file, rows, report, problems)

    def _parts(
        self, row: preferences.Preference, record: Record, report: Report, place: tuple[int, int]
    ) -> list[Part]:
        """Both sequences, or none if either is left out."""
        own = Report()
        parts: list[Part] = []
        for role, side in zip((Role.CHOSEN, Role.REJECTED), row, strict=True):
            samples = self._render(side, record, own, place)
            if len(samples) > 1:
                raise BadRow(
                    f"the {role.name.lower()} answer has several turns, which {self.template.name} "
                    "rewrites once others follow, so no one text has each after its prompt. End "
                    "both answers after their first turn."
                )
            kept = self._keep(samples, list(self._tokenize(samples)), own, place)
            if not kept:
                own.truncated, parts = Tally(), []
                break
            parts.append(Part(np.array(kept[0][0]), kept[0][1], role))
        for tally in (own.truncated, own.quoted, own.forgotten):
            tally.count = min(tally.count, 1)
        own.largest_piece = sum(len(part.ids) for part in parts)
        report.add(own)
        return parts
