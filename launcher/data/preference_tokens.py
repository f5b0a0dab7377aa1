"""Tokenizes a preference as its two conversations, each as supervised fine-tuning would."""

import numpy as np

from launcher.data import masks, preferences
from launcher.data.cache import Part, Role
from launcher.data.cells import BadRow
from launcher.data.formats import Record
from launcher.data.reader import Reader
from launcher.data.spans import RenderedText
from launcher.data.tokens import Encoded, Encoder, RowStats, Sequences, Tally

_SIDES = (Role.CHOSEN, Role.REJECTED)


class PreferenceEncoder(Encoder):
    def encode(self, file: int, records: list[Record]) -> Encoded:
        reader = Reader(self._config, self._files[file])
        report, parsed, rows, problems = RowStats(unused=reader.ledger.unused), [], [], []
        for record in records:
            try:
                row, own = reader.parse(record), RowStats()
                sides = self._sides(row, record, own, (file, record.line))
            except BadRow as error:
                problems.append((record.line, error))
                continue
            parsed.append((record.line, reader.hashes(row), self._score(record), sides, own))
        batch = self._batch(sample for *_, sides, _ in parsed for side in sides for sample in side)
        for line, hashes, score, sides, own in parsed:
            try:
                parts = self._parts(sides, batch, own, (file, line))
            except BadRow as error:
                problems.append((line, error))
                continue
            report.add(own)
            if parts:
                labels = sum(int(np.count_nonzero(part.mask)) for part in parts)
                parts = [part._replace(score=score) for part in parts]
                rows.append(Sequences(line, hashes, labels, parts))
        problems.sort(key=lambda problem: problem[0])
        return Encoded.of(file, rows, report, problems)

    def _score(self, record: Record) -> float:
        return 0.0

    def _sides(
        self, row: preferences.Preference, record: Record, own: RowStats, place: tuple[int, int]
    ) -> list[list[RenderedText]]:
        sides = [self._render(side, record, own, place) for side in row]
        for role, samples in zip(_SIDES, sides, strict=True):
            if len(samples) > 1:
                raise BadRow(
                    f"the {role.name.lower()} answer has several turns, which {self.template.name} "
                    "rewrites once others follow, so no one text has each after its prompt. End "
                    "both answers after their first turn."
                )
        return sides

    def _parts(
        self,
        sides: list[list[RenderedText]],
        batch: masks.TokenizedBatch,
        own: RowStats,
        place: tuple[int, int],
    ) -> list[Part]:
        """Both sequences, or none if either is left out. `own` is the report of this row alone."""
        parts: list[Part] = []
        for role, samples in zip(_SIDES, sides, strict=True):
            kept = self._keep(samples, batch, own, place)
            if not kept:
                own.truncated, parts = Tally(), []
                break
            parts.append(Part(np.array(kept[0][0]), kept[0][1], role))
        if parts and own.truncated.count and np.array_equal(parts[0].ids, parts[1].ids):
            own.truncated, parts = Tally(), []
            own.made_equal.add(place)
        for tally in (own.truncated, own.quoted, own.forgotten):
            tally.count = min(tally.count, 1)
        own.largest_sample = sum(len(part.ids) for part in parts)
        return parts
