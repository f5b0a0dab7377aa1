"""Tokenizes for a model with a classification head: labelled texts, or answers to be scored."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from launcher.artifacts.heads import ClassifierHead
from launcher.artifacts.kinds import max_length
from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.data import preferences
from launcher.data.cache import Part, Role
from launcher.data.cells import BadRow
from launcher.data.formats import Record
from launcher.data.labels import LabelTargets
from launcher.data.preference_tokens import PreferenceEncoder
from launcher.data.reader import Reader
from launcher.data.tokenizer import load_tokenizer, new_token_ids
from launcher.data.tokens import Encoded, RowStats, Sequences, limit_in_words, too_long
from launcher.errors import InputError
from launcher.runs.plan import PinnedData

_PROBLEMS = {
    "single_label": "Each row has one of {count:,} labels: {names}.",
    "multi_label": "Each row has any number of {count:,} labels: {names}.",
    "regression": "Each row's label is a number to predict.",
}
_NAMED = 30


class LabelEncoder:
    def __init__(self, config: Config, model: PinnedModel, data: PinnedData) -> None:
        self._config, self._files, self._head = config, data.files, model.head
        self.tokenizer = load_tokenizer(config, model, data)
        self.new_token_ids = new_token_ids(self.tokenizer, config, model, data)
        self.max_length = max_length(config, model)
        self.limit = limit_in_words(config, self.max_length)
        self.warnings: list[str] = []
        if self.max_length <= self.tokenizer.num_special_tokens_to_add(pair=True) + 1:
            raise InputError(f"data.max_length: {self.max_length} leaves no room for the text.")

    def stop_token_ids(self, kinds: set[str]) -> list[int]:
        return []

    def notes(self, kinds: set[str]) -> list[str]:
        assert self._head
        names = self._head.labels
        listed = ", ".join(names[:_NAMED]) + ", ..." * (len(names) > _NAMED)
        return [_PROBLEMS[self._head.problem].format(count=len(names), names=listed)]

    def save(self, folder: Path, kinds: set[str]) -> None:
        if self.max_length < self.tokenizer.model_max_length:  # `truncation=True` cuts as here.
            self.tokenizer.model_max_length = self.max_length
        self.tokenizer.chat_template = None
        _pad_as_the_head(self.tokenizer, self._head)
        self.tokenizer.save_pretrained(folder)
        assert self._head
        self._head.save(folder)

    def encode(self, file: int, records: list[Record]) -> Encoded:
        reader = Reader(self._config, self._files[file])
        report, rows, problems, cells = RowStats(unused=reader.ledger.unused), [], [], []
        targets = self._head and LabelTargets(self._head)
        for record in records:
            try:
                row = reader.parse(record)
                own = targets.of(row.label) if targets else []
                part, length = self.in_use(row.text)
                if length > self.max_length and self._config.long_rows == "refuse":
                    raise too_long(self._config, length, self.max_length)
            except BadRow as error:
                problems.append((record.line, error))
                continue
            report.longest = max(report.longest, length)
            is_dropped = length > self.max_length and self._config.long_rows == "drop"
            if length > self.max_length:
                (report.dropped if is_dropped else report.truncated).add((file, record.line))
            if not is_dropped:
                rows.append(Sequences(record.line, reader.hashes(row), len(part.ids), [part]))
                cells.append(json.dumps(own))
        return replace(Encoded.of(file, rows, report, problems), cells=cells)

    def in_use(self, texts: list[str]) -> tuple[Part, int]:
        """Cut to the limit, with the length that it had."""
        tokens = self.tokenizer(*texts, verbose=False)
        if not (length := len(tokens["input_ids"])):
            raise BadRow("the tokenizer makes no token of its text.")
        if length > self.max_length:
            tokens = self.tokenizer(*texts, truncation=True, max_length=self.max_length)
        ids = tokens["input_ids"]
        segments = np.array(tokens.get("token_type_ids") or [0] * len(ids), np.bool_)
        return Part(np.array(ids), segments, Role.TEXT), length


class RewardEncoder(PreferenceEncoder):
    def __init__(self, config: Config, model: PinnedModel, data: PinnedData) -> None:
        super().__init__(config, model, data)
        self._head = model.head

    def stop_token_ids(self, kinds: set[str]) -> list[int]:
        return []

    def save(self, folder: Path, kinds: set[str]) -> None:
        _pad_as_the_head(self.tokenizer, self._head)
        super().save(folder, kinds)
        assert self._head
        self._head.save(folder)

    def _score(self, record: Record) -> float:
        margin = preferences.margin(self._config.data.ignore_columns, record.value)[1]
        return np.nan if margin is None else margin


def _pad_as_the_head(tokenizer: Any, head: ClassifierHead | None) -> None:
    """Whoever uses the model pads. In training, positions count from the first token."""
    if head and head.pad_token_id is not None and head.pad_token_id < len(tokenizer):
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(head.pad_token_id)
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
