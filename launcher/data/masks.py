"""Tokenizes samples, with a loss mask for the tokens that hold their trained characters.

A tokenizer works on what lies between its added tokens, each part by itself. So texts are cut
before turn tokens, and a piece that recurs, such as a system turn, is tokenized once a batch.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.cells import BadRow
from launcher.data.markers import BREAK, any_of
from launcher.data.spans import RenderedText, Span

Masked = tuple[list[int], NDArray[np.bool_]]

_SHORTEST_PIECE = 80
"""Characters. A shorter piece costs more to handle than to tokenize again."""


def cuts(tokenizer: Any, turn_tokens: set[str]) -> re.Pattern[str]:
    """The turn tokens that are read alike whatever stands before them."""
    added = tokenizer.added_tokens_decoder.values() if tokenizer.is_fast else []
    return any_of(
        token.content
        for token in added
        if token.content in turn_tokens
        and not (token.lstrip or token.single_word or token.normalized)
        and sum(token.content in other.content for other in added) == 1
    )


class TokenizedBatch:
    def __init__(
        self, tokenizer: Any, cuts: re.Pattern[str], samples: Iterable[RenderedText]
    ) -> None:
        self._tokenizer = tokenizer
        self._pieces = {sample.text: _pieces(sample.text, cuts) for sample in samples}
        distinct = list({piece: None for pieces in self._pieces.values() for piece in pieces})
        # The template has written the special tokens; the tokenizer would add a second BOS.
        batch = tokenizer(
            distinct or [""], add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        self._ids: dict[str, list[int]] = dict(zip(distinct, batch["input_ids"], strict=False))
        self._encodings = dict(zip(distinct, batch.encodings or [], strict=False))

    def masked(self, sample: RenderedText) -> Masked:
        """A sample without spans is plain text, and trained whole."""
        pieces = self._pieces[sample.text]
        ids: list[int] = []
        for piece in pieces:
            ids += self._ids[piece]
        trained = np.full(len(ids), not sample.spans)
        for span in sample.spans:
            trained[slice(*self._tokens_of(span, pieces))] = True
        if sample.spans and BREAK in sample.text:
            stays = np.array([stay for piece in pieces for stay in self._not_breaks(piece)])
            ids, trained = np.array(ids)[stays].tolist(), trained[stays]
        trained[:1] = False
        return ids, trained

    def _tokens_of(self, span: Span, pieces: list[str]) -> tuple[int, int]:
        """The range of the tokens that hold any of these characters."""
        if not self._encodings:  # A tokenizer written in Python gives no offsets.
            before, through = (len(self._tokenizer.tokenize(pieces[0][:at])) for at in span)
            return before, through
        return self._place(span[0], pieces, ended=True), self._place(span[1], pieces, ended=False)

    def _place(self, at: int, pieces: list[str], ended: bool) -> int:
        """How many tokens have ended, or else begun, before this character."""
        before = 0
        for piece in pieces:
            if at < len(piece):
                break
            at, before = at - len(piece), before + len(self._ids[piece])
        else:
            return before
        chars, tokens = self._encodings[piece].token_to_chars, range(len(self._ids[piece]))
        if ended:
            return before + bisect_right(tokens, at, key=lambda token: chars(token)[1])
        return before + bisect_left(tokens, at, key=lambda token: chars(token)[0])

    def _not_breaks(self, piece: str) -> list[bool]:
        """Which tokens stay, once the breaks have kept quoted tokens from being read as such."""
        offsets = self._encodings[piece].offsets if self._encodings else [(0, len(piece))]
        texts = [piece[start:end] for start, end in offsets]
        if any(BREAK in text and text != BREAK for text in texts):
            quote = piece[max(piece.index(BREAK) - 2, 0) :][:20].replace(BREAK, "")
            raise BadRow(
                f"the row quotes a token that opens or ends a turn, at {quote!r}, and this "
                "tokenizer cannot keep it as plain text. Remove it."
            )
        return [text != BREAK for text in texts]


def _pieces(text: str, cuts: re.Pattern[str]) -> list[str]:
    pieces, start = [], 0
    while cut := cuts.search(text, start + _SHORTEST_PIECE):
        pieces.append(text[start : cut.start()])
        start = cut.start()
    return [*pieces, text[start:]]
