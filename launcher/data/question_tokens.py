"""Tokenizes prompts to sample answers to. Their other columns are kept for the rewards."""

import json
from dataclasses import replace

import numpy as np

from launcher.data.cache import Part, Role
from launcher.data.cells import BadRow
from launcher.data.formats import Record
from launcher.data.questions import PromptRow, answered
from launcher.data.reader import Reader
from launcher.data.tokens import Encoded, Encoder, RowStats, Sequences


class QuestionEncoder(Encoder):
    def notes(self, kinds: set[str]) -> list[str]:
        samples, max_new_tokens = self._config.task.sampled
        return [
            f"A step samples {samples} answers of up to {max_new_tokens:,} tokens to "
            "each prompt. The counts of tokens are those of the prompts.",
            *super().notes(kinds - {"text"}),
            *["Rows of plain text are continued, with no template."] * ("text" in kinds),
        ]

    def encode(self, file: int, records: list[Record]) -> Encoded:
        reader = Reader(self._config, self._files[file])
        report, rows, problems, cells = RowStats(unused=reader.ledger.unused), [], [], []
        for record in records:
            try:
                row = reader.parse(record)
                ids = self._prompt_ids(row, record, report, (file, record.line))
            except BadRow as error:
                problems.append((record.line, error))
                continue
            if ids:
                part = Part(np.array(ids), np.zeros(len(ids), np.bool_), Role.PROMPT)
                rows.append(Sequences(record.line, reader.hashes(row), 0, [part]))
                cells.append(json.dumps(row.for_rewards, default=str))
        return replace(Encoded.of(file, rows, report, problems), cells=cells)

    def _prompt_ids(
        self, row: PromptRow, record: Record, report: RowStats, place: tuple[int, int]
    ) -> list[int]:
        """Nothing if it is left out. A prompt that was cut would ask something else."""
        _, max_new_tokens = self._config.task.sampled
        if isinstance(row.asked, str):
            report.kinds.add("text")
            ids = self.opening(row.asked)[1] if row.asked.strip() else []
        else:
            self._render(answered(row.asked), record, report, place)  # It notes the row's kinds.
            ids = self.prompt(answered(row.asked))[1]
        if not ids:
            raise BadRow("the text is empty.")
        report.longest = max(report.longest, len(ids))
        if len(ids) < self.max_length:
            whole = min(len(ids) + max_new_tokens, self.max_length)
            report.largest_sample = max(report.largest_sample, whole)
            return ids
        if self._config.long_rows == "refuse":
            raise BadRow(
                f"the prompt has {len(ids):,} tokens, which leaves no room for an answer within "
                f"{self.limit}). Shorten it, or set data.long_rows to drop."
            )
        report.cut_off.add(place)
        return []
