"""Tokenizes a query with its passages: apart for a bi-encoder, and in pairs for a reranker."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from launcher.artifacts import usage
from launcher.artifacts.kinds import max_length
from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.data import retrieval
from launcher.data.cache import MISSED, Part, Role
from launcher.data.cells import BadRow
from launcher.data.formats import Record
from launcher.data.reader import Reader
from launcher.data.tokenizer import load_tokenizer, new_token_ids
from launcher.data.tokens import Encoded, RowStats, Sequences
from launcher.errors import InputError
from launcher.runs.plan import PinnedData

_SIMILARITIES = {True: "cosine", False: "dot product"}
_LEAST_TEXT = 4
"""Tokens that a limit must leave for the text, beside special tokens and fixed words."""

_Sequence = tuple[list[int], list[int] | None]
"""Token ids, and their loss mask if they have one."""


class RetrievalEncoder:
    _usage_class: type[usage.BiEncoderUsage | usage.RerankerUsage] = usage.BiEncoderUsage

    def __init__(self, config: Config, model: PinnedModel, data: PinnedData) -> None:
        self._config = config
        self._task: Any = config.task
        self._policy, self._files = config.long_rows, data.files
        self.tokenizer = load_tokenizer(config, model, data)
        self.new_token_ids = new_token_ids(self.tokenizer, config, model, data)
        self.warnings: list[str] = []
        self.max_length = max_length(config, model)
        self._usage: usage.BiEncoderUsage | usage.RerankerUsage
        self._usage = own = self._usage_class.of(config, model, data.tokenizer)
        if own.lower_case:
            _lower_case(self.tokenizer)
        if isinstance(own, usage.BiEncoderUsage):
            if own.changes_similarity and own.own.model.similarity_fn_name:
                self.warnings.append(
                    f"task.normalize: is {str(own.normalize).lower()}, so the result will compare "
                    f"by {_SIMILARITIES[own.normalize]}, which ranks otherwise than the "
                    f"{own.own.model.similarity_fn_name} similarity of the model it starts from."
                )
            self.limit = f"their limits ({own.query_max_length:,} for a query and "
            self.limit += f"{own.passage_max_length:,} for a passage"
            for side in ("query", "passage"):
                fixed = self.tokenizer.encode(getattr(own, f"{side}_instruction"))
                _require_room(f"task.{side}_max_length", getattr(own, f"{side}_max_length"), fixed)
        else:
            self.limit = f"their limits ({own.max_length:,} for a query with a passage"
            self._frame = self._frame_of(own.question)
            fixed = [token for part in self._frame for token in part]
            _require_room("data.max_length", own.max_length, fixed)

    def stop_token_ids(self, kinds: set[str]) -> list[int]:
        return []

    def notes(self, kinds: set[str]) -> list[str]:
        if isinstance(own := self._usage, usage.BiEncoderUsage):
            similarity = _SIMILARITIES[own.normalize]
            return [f"Embeddings are made by {own.pooling} pooling, and compared by {similarity}."]
        if own.question is None:
            return ["A passage's score comes from a classification head, which is trained whole."]
        answer = self.tokenizer.decode(self._frame[-1][-1:])
        return [f'A passage\'s score is the logit of the last token, "{answer}".']

    def save(self, folder: Path, kinds: set[str]) -> None:
        # Whoever uses the model pads, and positions in training count from the first token.
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side = self.tokenizer.init_kwargs["padding_side"] = "right"
        if isinstance(self._usage, usage.BiEncoderUsage):
            self.tokenizer.chat_template = None  # sentence-transformers would wrap each text in it.
        self.tokenizer.save_pretrained(folder)
        self._usage.save(folder)

    def encode(self, file: int, records: list[Record]) -> Encoded:
        reader = Reader(self._config, self._files[file])
        report, rows, problems = RowStats(unused=reader.ledger.unused), [], []
        queries = []
        path = self._files[file].path
        asking = Role.LONE_QUERY if retrieval.stands_alone(path) else Role.QUERY
        for record in records:
            try:
                row = reader.parse(record)
                parts = self._parts(row, asking, report, (file, record.line))
            except BadRow as error:
                problems.append((record.line, error))
                continue
            if parts:
                drawn = self._drawn(parts, report)
                rows.append(Sequences(record.line, reader.hashes(row), drawn, parts))
                queries.append(row.text)
                if self._is_unreadable(row, parts):
                    held_out = self._files[file].side == "eval"
                    tally = report.unreadable_held_out if held_out else report.unreadable
                    tally.add((file, record.line))
        return replace(Encoded.of(file, rows, report, problems), queries=queries)

    def _parts(
        self, row: retrieval.Query, asking: Role, report: RowStats, place: tuple[int, int]
    ) -> list[Part]:
        own, passages = self._usage, row.positives + row.negatives
        query = (own.query_instruction if row.instruction is None else row.instruction) + row.text
        texts = [own.passage_instruction + passage.text for passage in passages]
        roles = [Role.POSITIVE] * len(row.positives) + [Role.NEGATIVE] * len(row.negatives)
        scores = [passage.score or 0.0 for passage in passages]
        asked, *hashes = map(retrieval.text_hash, [query, *texts])
        if isinstance(own, usage.BiEncoderUsage):
            roles, scores, hashes = [asking, *roles], [0.0, *scores], [asked, *hashes]
        sequences, uncut = self._sequences(query, texts)
        if not all(ids for ids, _ in sequences):
            raise BadRow("the tokenizer makes no token of one of its texts.")
        report.longest = max(report.longest, *uncut)
        if cut := [n for n, (ids, _) in zip(uncut, sequences, strict=True) if n > len(ids)]:
            if self._policy == "refuse":
                raise BadRow(
                    f"a text of {max(cut):,} tokens is past {self.limit}). Raise them, or set "
                    "data.long_rows to truncate or drop."
                )
            (report.dropped if self._policy == "drop" else report.truncated).add(place)
            if self._policy == "drop":
                return []
        ranks = [rank or MISSED for rank in getattr(row, "ranks", ())] or [0] * len(roles)
        is_labelled = isinstance(row, retrieval.Labelled)
        about = zip(roles, scores, hashes, repeat(asked), ranks, repeat(is_labelled))
        return [
            Part(np.array(ids), np.array(mask or [0] * len(ids), np.bool_), *rest)
            for (ids, mask), rest in zip(sequences, about, strict=True)
        ]

    def alone(
        self, side: str, texts: Sequence[str], instructions: Sequence[str | None] = ()
    ) -> list[list[int]]:
        """A bi-encoder's tokens of many texts, on the side "query" or "passage". They are cut."""
        usual, most = (getattr(self._usage, f"{side}_{n}") for n in ("instruction", "max_length"))
        whole = [(own or usual) + text for text, own in zip_longest(texts, instructions)]
        options = {"return_attention_mask": False, "return_token_type_ids": False}
        if not whole:
            return []
        return list(self.tokenizer(whole, truncation=True, max_length=most, **options)["input_ids"])

    def passage_hash(self, text: str) -> int:
        return retrieval.text_hash(self._usage.passage_instruction + text)

    def in_use(self, query: str, instruction: str | None, passages: list[str]) -> list[Part]:
        """A bi-encoder's query and then its passages, or a reranker's pairs. Long texts are cut."""
        own = self._usage
        asked = (own.query_instruction if instruction is None else instruction) + query
        sequences, _ = self._sequences(asked, [own.passage_instruction + one for one in passages])
        return [
            Part(np.array(ids), np.array(mask or [0] * len(ids), np.bool_))
            for ids, mask in sequences
        ]

    def _sequences(self, query: str, passages: list[str]) -> tuple[list[_Sequence], list[int]]:
        if isinstance(own := self._usage, usage.BiEncoderUsage):
            return self._apart(own, query, passages)
        return (self._paired if own.question is None else self._asked)(own, query, passages)

    def _is_unreadable(self, row: retrieval.Query, parts: list[Part]) -> bool:
        """By characters, since one unknown token may stand for a whole sentence."""
        unknown = self.tokenizer.unk_token_id
        if unknown is None or not any(unknown in part.ids for part in parts):
            return False
        texts = [row.text, (row.positives + row.negatives)[0].text]
        known = ([token for token in ids if token != unknown] for ids in self._ids(texts))
        return any(
            2 * len("".join(self.tokenizer.decode(ids).split())) < len("".join(text.split()))
            for text, ids in zip(texts, known, strict=True)
        )

    def _apart(
        self, own: usage.BiEncoderUsage, query: str, passages: list[str]
    ) -> tuple[list[_Sequence], list[int]]:
        """The sequences, and the lengths that they would have without truncation."""
        texts = [query, *passages]
        limits = [own.query_max_length] + [own.passage_max_length] * len(passages)
        whole = self.tokenizer(texts, verbose=False)["input_ids"]
        # Only the tokenizer knows which special tokens must stay at the end.
        kept = [
            ids
            if len(ids) <= most
            else self.tokenizer.encode(text, truncation=True, max_length=most)
            for text, ids, most in zip(texts, whole, limits, strict=True)
        ]
        return [(ids, None) for ids in kept], [len(ids) for ids in whole]

    def _paired(
        self, own: usage.RerankerUsage, query: str, passages: list[str]
    ) -> tuple[list[_Sequence], list[int]]:
        pairs = self.tokenizer([query] * len(passages), passages, verbose=False)
        uncut = [len(ids) for ids in pairs["input_ids"]]
        if max(uncut) > own.max_length or own.query_max_length or own.passage_max_length:
            pairs = self.tokenizer(
                [self._shortened(query, own.query_max_length)] * len(passages),
                [self._shortened(passage, own.passage_max_length) for passage in passages],
                truncation="longest_first",
                max_length=own.max_length,
            )
        segments = pairs.get("token_type_ids") or [None] * len(passages)
        return list(zip(pairs["input_ids"], segments, strict=True)), uncut

    def _asked(
        self, own: usage.RerankerUsage, query: str, passages: list[str]
    ) -> tuple[list[_Sequence], list[int]]:
        start, between, end = self._frame
        fixed = len(start + between + end)
        room = own.max_length - fixed
        asked, *offered = self._ids([f"A: {query}", *(f"B: {passage}" for passage in passages)])
        kept = asked[: own.query_max_length]
        # All passages of a query get the same query, or their scores would not compare.
        kept = kept[: max(room * 3 // 4, room - max(map(len, offered)))]
        sequences: list[_Sequence] = []
        for passage in offered:
            ids = (
                start + kept + between + passage[: own.passage_max_length][: room - len(kept)] + end
            )
            sequences.append((ids, [0] * (len(ids) - 1) + [1]))
        return sequences, [fixed + len(asked) + len(passage) for passage in offered]

    def _frame_of(self, question: str | None) -> list[list[int]]:
        """The tokens before, between and after a query and its passage, as FlagEmbedding's."""
        if question is None:
            return [[0] * self.tokenizer.num_special_tokens_to_add(pair=True)]
        newline, asking, yes = self._ids(["\n", question, "Yes"])
        bos = self.tokenizer.bos_token_id
        start = [] if bos in (None, self.tokenizer.pad_token_id) else [bos]
        return [start, newline, newline + asking + yes[:1]]

    def _ids(self, texts: list[str]) -> Any:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _shortened(self, text: str, most: int | None) -> str:
        (ids,) = self._ids([text])
        return self.tokenizer.decode(ids[:most]) if most and len(ids) > most else text

    def _drawn(self, parts: list[Part], report: RowStats) -> int:
        """The tokens that a step takes of this row on average."""
        most: dict[int, int] = {Role.NEGATIVE: self._task.group_size - 1}
        most |= dict.fromkeys(Role, self._task.group_size) if parts[0].is_labelled else {}
        average = largest = 0.0
        for role in {part.role for part in parts}:
            lengths = sorted((len(part.ids) for part in parts if part.role == role), reverse=True)
            taken = lengths[: most.get(role, 1)]
            average += len(taken) * sum(lengths) / len(lengths)
            largest += sum(taken)
        longest = max(len(part.ids) for part in parts)
        together = longest if isinstance(self._usage, usage.BiEncoderUsage) else round(largest)
        report.largest_sample = max(report.largest_sample, together, longest)
        return round(average)


class PairEncoder(RetrievalEncoder):
    """Puts the query before each passage, in one sequence."""

    _usage_class = usage.RerankerUsage


def _lower_case(tokenizer: Any) -> None:
    """As sentence-transformers does it, which leaves special tokens as they are."""
    from tokenizers import normalizers

    if not tokenizer.is_fast:
        getattr(tokenizer, "basic_tokenizer", tokenizer).do_lower_case = True
        return
    core = tokenizer.backend_tokenizer
    own: Any = core.normalizer
    steps = list(own) if type(own).__name__ == "Sequence" else [own] if own else []
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        core.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])


def _require_room(key: str, limit: int, fixed: list[int]) -> None:
    if limit < len(fixed) + _LEAST_TEXT:
        raise InputError(
            f"{key}: {limit} tokens leave no room for the text, since {len(fixed)} are taken by "
            "special tokens and the instruction or question. Raise it."
        )
