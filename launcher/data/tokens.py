"""Turns a batch of records into token ids and loss masks."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.artifacts.kinds import max_length
from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.data import masks, shapes
from launcher.data.cache import ID, PART, ROW, Part
from launcher.data.cells import BadRow, as_text
from launcher.data.formats import Record
from launcher.data.reader import Reader
from launcher.data.rows import UNSPLITTABLE
from launcher.data.spans import NOTES, RenderedText, Renderer
from launcher.data.templates import Template
from launcher.data.tokenizer import load_tokenizer, new_token_ids
from launcher.runs.plan import PinnedData


@dataclass
class Tally:
    """How many rows something happened to, and the file number and line of the first."""

    count: int = 0
    first: tuple[int, int] = (0, 0)

    def add(self, place: tuple[int, int], count: int = 1) -> None:
        self.first = self.first if self.count else place
        self.count += count


@dataclass
class RowStats:
    """What happened to some rows, apart from their tokens."""

    truncated: Tally = field(default_factory=Tally)
    in_pieces: Tally = field(default_factory=Tally)
    """Texts that `data.long_rows: split` made several examples of."""
    dropped: Tally = field(default_factory=Tally)
    filtered: Tally = field(default_factory=Tally)
    """Dropped by `data.transform`."""
    cut_off: Tally = field(default_factory=Tally)
    """Left without a trained token by truncation."""
    made_equal: Tally = field(default_factory=Tally)
    """Pairs whose answers differ only beyond the limit."""
    unreadable: Tally = field(default_factory=Tally)
    """Have a text of which the tokenizer knows less than half."""
    unreadable_held_out: Tally = field(default_factory=Tally)
    """Likewise in `data.eval`."""
    unanswered: Tally = field(default_factory=Tally)
    quoted: Tally = field(default_factory=Tally)
    """Quote a token that opens or ends a turn."""
    forgotten: Tally = field(default_factory=Tally)
    """The template leaves reasoning, or words beside a call, out of a turn that is only context."""
    longest: int = 0
    largest_sample: int = 0
    """Of rows with several sequences: the most tokens that must share a micro-batch."""
    kinds: set[str] = field(default_factory=set)
    """Which kinds of row occur, such as `text`, `chat` and `tools`, and what was done to some."""
    unused: set[str] = field(default_factory=set)
    """The columns and turn fields that are left out."""

    def add(self, other: "RowStats", scale: float = 1) -> None:
        for name, tally in vars(other).items():
            if isinstance(tally, Tally):
                getattr(self, name).add(tally.first, round(tally.count * scale))
        self.longest = max(self.longest, other.longest)
        self.largest_sample = max(self.largest_sample, other.largest_sample)
        self.kinds |= other.kinds
        self.unused |= other.unused


class Sequences(NamedTuple):
    """A row that has several."""

    line: int
    hashes: tuple[int, int]
    trained_tokens: int
    parts: list[Part]


@dataclass
class Encoded:
    file: int
    rows: NDArray[np.void]
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    report: RowStats
    problems: list[tuple[int, BadRow]]
    parts: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, PART))
    queries: list[str] = field(default_factory=list)
    """Of each row, if it has one."""
    cells: list[str] = field(default_factory=list)
    """What else the task keeps of each row, as JSON."""

    @classmethod
    def of(
        cls, file: int, rows: list[Sequences], report: RowStats, problems: list[tuple[int, BadRow]]
    ) -> "Encoded":
        parts = [part for row in rows for part in row.parts]
        table = [
            (
                sum(len(one.ids) for one in row.parts),
                row.trained_tokens,
                file,
                row.line,
                *row.hashes,
            )
            for row in rows
        ]
        return cls(
            file,
            np.array(table, ROW),
            np.concatenate([[], *(part.ids for part in parts)]).astype(ID),
            np.concatenate([[], *(part.mask for part in parts)]).astype(np.bool_),
            report,
            problems,
            np.array([(len(part.ids), *part[2:]) for part in parts], PART),
        )


def limit_in_words(config: Config, limit: int) -> str:
    name = "data.max_length" if config.data.max_length else "the model's positions"
    return f"{name} ({limit:,}"


def too_long(config: Config, length: int, limit: int, is_text: bool = False) -> BadRow:
    bound = (
        f"data.max_length is {limit:,}. Raise that"
        if config.data.max_length
        else f"the model has only {limit:,} positions. Shorten it, take a model with more"
    )
    return BadRow(
        f"the row has {length:,} tokens, and {bound}, or set data.long_rows to truncate or drop."
        + " To train on all of it in pieces, set that to split." * is_text
    )


class Encoder:
    def __init__(self, config: Config, model: PinnedModel, data: PinnedData) -> None:
        self._config, self._settings, self._files = config, config.data, data.files
        self.tokenizer = tokenizer = load_tokenizer(config, model, data)
        self.new_token_ids = new_token_ids(tokenizer, config, model, data)
        adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self._bos = tokenizer.bos_token if adds_bos else ""
        self.template = Template(tokenizer, config.data, data, self._bos)
        self._renderer = Renderer(self.template, self._bos)
        self._cuts = masks.cuts(tokenizer, self.template.turn_tokens)
        self.warnings = self.template.warnings
        self.max_length = max_length(config, model)
        self.limit = limit_in_words(config, self.max_length)
        own = config.data
        self._template_given = bool(
            data.template or own.template or own.template_options or own.system_prompt
        )

    def notes(self, kinds: set[str]) -> list[str]:
        chat = self.template.notes + self.template.adaptations(kinds)
        chat += [note for kind, note in NOTES.items() if kind in kinds]
        if options := sorted(k.removeprefix("option ") for k in kinds if k.startswith("option ")):
            chat.append(
                f"Rows set the template's {', '.join(options)}. The saved template "
                "has only data.template_options as defaults, so pass the same in use."
            )
        without = " and no system prompt" * bool(self._settings.system_prompt)
        text = [f"Rows of plain text are trained whole, with no template{without}."]
        return chat * ("chat" in kinds) + text * ("text" in kinds)

    def save(self, folder: Path, kinds: set[str]) -> None:
        if "chat" in kinds or self._template_given:
            self.tokenizer.chat_template = self.template.source(kinds)
        self.tokenizer.save_pretrained(folder)

    def stop_token_ids(self, kinds: set[str]) -> list[int]:
        stops = self.template.stops[:1] * ("chat" in kinds)
        stops += [s for s in self.template.stops + self.template.call_stops if f"stop {s}" in kinds]
        stops += self.template.call_stops * ("tools" in kinds)
        if "text" in kinds and self.tokenizer.eos_token:
            stops.append(self.tokenizer.eos_token)
        return self.tokenizer.convert_tokens_to_ids(list(dict.fromkeys(stops)))

    def encode(self, file: int, records: list[Record]) -> Encoded:
        reader = Reader(self._config, self._files[file])
        report, problems, parsed = RowStats(unused=reader.ledger.unused), [], []
        for record in records:
            try:
                row = reader.parse(record)
                samples = self._render(row, record, report, (file, record.line))
            except BadRow as error:
                problems.append((record.line, error))
                continue
            parsed.append((record.line, reader.hashes(row), samples))
        batch = self._batch(sample for *_, samples in parsed for sample in samples)
        rows, all_ids, all_trained = [], [], [np.zeros(0, np.bool_)]
        for line, hashes, samples in parsed:
            try:
                kept = self._keep(samples, batch, report, (file, line))
            except BadRow as error:
                problems.append((line, error))
                continue
            for ids, trained in kept:
                rows.append((len(ids), np.count_nonzero(trained), file, line, *hashes))
                all_ids += ids
                all_trained.append(trained)
        problems.sort(key=lambda problem: problem[0])
        return Encoded(
            file,
            np.array(rows, ROW),
            np.array(all_ids, ID),
            np.concatenate(all_trained),
            report,
            problems,
        )

    def prompt(self, row: shapes.Conversation) -> tuple[str, list[int]]:
        """All that comes before its one trained turn, as text and as tokens."""
        cells = [message["content"] for message in row.messages]
        sample = self._renderer.samples(row, cells, set(), set())[-1]
        ids, trained = self._batch([sample]).masked(sample)
        return sample.text[: sample.spans[-1][0]], ids[: trained.argmax()]

    def whole(self, row: shapes.Conversation) -> list[int]:
        """Up to the end of its last answer, whatever that is."""
        last = max(n for n, turn in enumerate(row.messages) if turn["role"] == "assistant")
        cells = [message["content"] for message in row.messages]
        sample = self._renderer.samples(row._replace(trained=[last]), cells, set(), set())[-1]
        return self._batch([sample]).masked(sample)[0]

    def opening(self, text: str) -> tuple[str, list[int]]:
        """A plain text without its end."""
        sample = RenderedText(self._bos + text.removeprefix(self._bos), [])
        return sample.text, self._batch([sample]).masked(sample)[0]

    def _render(
        self, row: shapes.Row, record: Record, report: RowStats, place: tuple[int, int]
    ) -> list[RenderedText]:
        """Nothing, if the row has nothing to learn."""
        if isinstance(row, str):
            report.kinds.add("text")
            eos = self.tokenizer.eos_token or ""
            text = self._bos + row.removeprefix(self._bos).removesuffix(eos) + eos
            return [RenderedText(text, [])] if row.strip() else []
        report.kinds.add("chat")
        if not row.trained:
            return []
        kinds: set[str] = set()
        samples = self._renderer.samples(row, record.value.values(), kinds, report.unused)
        for sample in samples if "tools" in kinds or row.options else []:
            as_text(sample.text, "tools" if row.tools else "chat_template_kwargs")
        if "quoted" in kinds:
            report.quoted.add(place)
        if "forgotten" in kinds:
            report.forgotten.add(place)
        report.kinds |= kinds
        return samples

    def _batch(self, samples: Iterable[RenderedText]) -> masks.TokenizedBatch:
        return masks.TokenizedBatch(self.tokenizer, self._cuts, samples)

    def _keep(
        self,
        samples: list[RenderedText],
        batch: masks.TokenizedBatch,
        report: RowStats,
        place: tuple[int, int],
    ) -> list[masks.Masked]:
        """The tokens that stay of each of a row's samples."""
        limit, policy = self.max_length, self._config.long_rows
        whole = list(map(batch.masked, samples))
        length = max((len(ids) for ids, _ in whole), default=0)
        whole = [(ids, trained) for ids, trained in whole if trained.any()]
        if whole and self._settings.train_on_prompt:
            # The last sample has the prompts of the others too.
            whole[-1][1][1:] = True
        kept = [(ids[:limit], trained[:limit]) for ids, trained in whole if trained[:limit].any()]
        report.longest = max(report.longest, length)
        is_text = not any(sample.spans for sample in samples)
        if length > limit and policy == "refuse":
            raise too_long(self._config, length, limit, is_text)
        if length > limit > 1 and policy == "split":
            if not is_text:
                raise BadRow(
                    f"the conversation has {length:,} tokens, more than {self.limit}). "
                    + UNSPLITTABLE
                )
            report.in_pieces.add(place)
            return self._pieces(whole[0][0])
        if length > limit and policy == "drop":
            report.dropped.add(place)
            return []
        if not kept:
            (report.cut_off if length > limit else report.unanswered).add(place)
            return []
        if length > limit:
            report.truncated.add(place)
        return kept

    def _pieces(self, ids: list[int]) -> list[masks.Masked]:
        """Each token but the first is trained in one piece.

        Nothing predicts a piece's own first token, so that is BOS, which a model that has one needs
        at every start, or else the last token of the piece before.
        """
        step = self.max_length - 1
        pieces = (
            [ids[0 if self._bos else start - 1], *ids[start : start + step]]
            for start in range(1, len(ids), step)
        )
        return [(piece, np.arange(len(piece)) > 0) for piece in pieces]
