"""Turns a batch of records into token ids, and marks the tokens that are trained."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.config.schema import Config
from launcher.data import shapes
from launcher.data.cache import ID, PART, ROW, Part
from launcher.data.cells import BadRow, as_text
from launcher.data.formats import Record
from launcher.data.reader import Reader
from launcher.data.templates import Template
from launcher.data.tokenizer import load_tokenizer, new_token_ids
from launcher.data.turns import reasoning
from launcher.runs.plan import PinnedData, PinnedModel


@dataclass
class Tally:
    """How many rows something happened to, and the file number and line of the first."""

    count: int = 0
    first: tuple[int, int] = (0, 0)

    def add(self, place: tuple[int, int], count: int = 1) -> None:
        self.first = self.first if self.count else place
        self.count += count


@dataclass
class Report:
    """What happened to some rows, apart from their tokens."""

    truncated: Tally = field(default_factory=Tally)
    dropped: Tally = field(default_factory=Tally)
    cut_off: Tally = field(default_factory=Tally)
    """Left without a trained token by truncation."""
    unanswered: Tally = field(default_factory=Tally)
    unreasoned: Tally = field(default_factory=Tally)
    """The template leaves out the reasoning of the last trained turn."""
    longest: int = 0
    largest_piece: int = 0
    """Of rows with several sequences: the most tokens that must share a micro-batch."""
    kinds: set[str] = field(default_factory=set)
    """Which of `text`, `chat`, `system` and `tools` occur."""
    unused: set[str] = field(default_factory=set)
    """The columns and turn fields that are left out."""

    def add(self, other: "Report", scale: float = 1) -> None:
        for name, tally in vars(other).items():
            if isinstance(tally, Tally):
                getattr(self, name).add(tally.first, round(tally.count * scale))
        self.longest = max(self.longest, other.longest)
        self.largest_piece = max(self.largest_piece, other.largest_piece)
        self.kinds |= other.kinds
        self.unused |= other.unused


class Sequences(NamedTuple):
    """A row that has several."""

    line: int
    hash: int
    trained_tokens: int
    parts: list[Part]


@dataclass
class Encoded:
    file: int
    rows: NDArray[np.void]
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    report: Report
    problems: list[tuple[int, BadRow]]
    parts: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, PART))

    @classmethod
    def of(
        cls, file: int, rows: list[Sequences], report: Report, problems: list[tuple[int, BadRow]]
    ) -> "Encoded":
        parts = [part for row in rows for part in row.parts]
        table = [
            (sum(len(part.ids) for part in row.parts), row.trained_tokens, file, row.line, row.hash)
            for row in rows
        ]
        return cls(
            file,
            np.array(table, ROW),
            np.concatenate([[], *(part.ids for part in parts)]).astype(ID),
            np.concatenate([[], *(part.marks for part in parts)]).astype(np.bool_),
            report,
            problems,
            np.array([(len(part.ids), part.role, part.score) for part in parts], PART),
        )


class Encoder:
    def __init__(self, config: Config, model: PinnedModel, data: PinnedData) -> None:
        self._config, self._settings, self._files = config, config.data, data.files
        self.tokenizer = tokenizer = load_tokenizer(config, model, data)
        self.new_token_ids = new_token_ids(tokenizer, config, model, data)
        adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self._bos = tokenizer.bos_token if adds_bos else ""
        self.template = Template(tokenizer, config.data.template, data.template, self._bos)
        self.warnings = self.template.warnings
        self.limit = f"data.max_length ({config.data.max_length:,}"
        self._template_given = bool(data.template or config.data.template)

    def notes(self, kinds: set[str]) -> list[str]:
        chat = self.template.notes + self.template.adaptations("tools" in kinds, "system" in kinds)
        text = ["Rows of plain text are trained whole, with no template."]
        return chat * ("chat" in kinds) + text * ("text" in kinds)

    def save(self, folder: Path, kinds: set[str]) -> None:
        if "chat" in kinds or self._template_given:
            self.tokenizer.chat_template = self.template.source("tools" in kinds, "system" in kinds)
        self.tokenizer.save_pretrained(folder)

    def stop_token_ids(self, kinds: set[str]) -> list[int]:
        stops = self.template.stops[: None if "tools" in kinds else 1] if "chat" in kinds else []
        if "text" in kinds and self.tokenizer.eos_token:
            stops = [*stops, self.tokenizer.eos_token]
        return self.tokenizer.convert_tokens_to_ids(list(dict.fromkeys(stops)))

    def encode(self, file: int, records: list[Record]) -> Encoded:
        reader = Reader(self._config, self._files[file])
        report, problems, parsed, texts = Report(unused=reader.ledger.unused), [], [], []
        for record in records:
            try:
                row = reader.parse(record)
                content = shapes.content_hash(row)
                row, text = self._render(row, report)
            except BadRow as error:
                problems.append((record.line, error))
                continue
            if row.strip() if isinstance(row, str) else row.trained:
                parsed.append((record.line, content, row))
                texts.append(text)
            else:
                report.unanswered.add((file, record.line))
        # The template has written the special tokens; the tokenizer would add a second BOS.
        batch = self.tokenizer(
            texts or [""], add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        rows, all_ids, masks = [], [], [np.zeros(0, np.bool_)]
        for i, (line, content, row) in enumerate(parsed):
            ids, encoding = batch["input_ids"][i], batch.encodings and batch.encodings[i]
            try:
                trained = self._keep(row, texts[i], len(ids), encoding, report, (file, line))
            except BadRow as error:
                problems.append((line, error))
                continue
            if trained is not None:
                rows.append((len(trained), np.count_nonzero(trained), file, line, content))
                all_ids += ids[: len(trained)]
                masks.append(trained)
        problems.sort(key=lambda problem: problem[0])
        return Encoded(
            file,
            np.array(rows, ROW),
            np.array(all_ids, ID),
            np.concatenate(masks),
            report,
            problems,
        )

    def _render(self, row: shapes.Row, report: Report) -> tuple[shapes.Row, str]:
        if isinstance(row, str):
            report.kinds.add("text")
            eos = self.tokenizer.eos_token or ""
            return row, self._bos + row.removeprefix(self._bos).removesuffix(eos) + eos
        report.kinds.add("chat")
        if row.messages[0]["role"] == "system":
            report.kinds.add("system")
        row = self.template.fit(row)
        text = self.template.render(row)
        if row.uses_tools:
            report.kinds.add("tools")
            as_text(text, "tools")
        return row, text

    def _keep(
        self,
        row: shapes.Row,
        text: str,
        length: int,
        encoding: Any,
        report: Report,
        place: tuple[int, int],
    ) -> NDArray[np.bool_] | None:
        """The mask of the tokens that stay, or nothing if the row is left out."""
        limit, policy = self._settings.max_length, self._settings.long_rows
        report.longest = max(report.longest, length)
        if length > limit and policy == "refuse":
            raise BadRow(
                f"the row has {length:,} tokens, and data.max_length is {limit:,}. Raise that, "
                "or set data.long_rows to truncate or drop."
            )
        if length > limit and policy == "drop":
            report.dropped.add(place)
            return None
        trained = np.zeros(min(length, limit), np.bool_)
        if isinstance(row, str) or self._settings.train_on_prompt:
            trained[1:] = True
        if not isinstance(row, str):
            answered = False
            for turn, span in zip(row.trained, self.template.spans(row, text), strict=True):
                first, end = self._tokens_of(span, text, length, encoding)
                if first >= limit:
                    break
                trained[max(first, 1) : end] = answered = True
                thoughts = reasoning(row.messages[turn]) if turn == row.trained[-1] else []
                if any(text.find(thought, *span) < 0 for thought in thoughts):
                    report.unreasoned.add(place)
            # With train_on_prompt such a row has labels, but would teach only the question.
            trained &= answered
        if not trained.any():
            (report.cut_off if length > limit else report.unanswered).add(place)
            return None
        if length > limit:
            report.truncated.add(place)
        return trained

    def _tokens_of(
        self, span: tuple[int, int], text: str, length: int, encoding: Any
    ) -> tuple[int, int]:
        """The range of the tokens that hold any of these characters."""
        if not encoding:  # A tokenizer written in Python gives no offsets.
            before, through = (len(self.tokenizer.tokenize(text[:at])) for at in span)
            return before, through
        chars = encoding.token_to_chars
        return (
            bisect_right(range(length), span[0], key=lambda token: chars(token)[1]),
            bisect_left(range(length), span[1], key=lambda token: chars(token)[0]),
        )
