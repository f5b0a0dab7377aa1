"""A language model's prediction is its answer."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from launcher.artifacts import kinds
from launcher.artifacts.files import read_settings
from launcher.data.cache import Part
from launcher.data.cells import BadRow
from launcher.data.questions import question
from launcher.inference.predictor import Computation, Decoding, EncodedRow, SequenceResult
from launcher.inference.prompts import Prompter
from launcher.inference.trained import Trained

if TYPE_CHECKING:
    from launcher.inference.loading import LoadedModel

_TOKENS_AT_ONCE = 32768
_CONTINUES = 1
"""The role of a plain text."""


class AnswerPredictor:
    def __init__(self, trained: Trained, decoding: Decoding) -> None:
        self._prompter, self._decoding = Prompter(trained), decoding
        self._positions = kinds.positions(read_settings(trained.plan.model.path)) or 2**31
        self.new_token_ids = self._prompter.encoder.new_token_ids

    def encode(self, record: dict[str, Any], columns: dict[str, str]) -> EncodedRow:
        row, seen = question(record, columns)
        asked = self._prompter.ask(row)
        if not asked.ids:
            raise BadRow("the text is empty.")
        if len(asked.ids) >= self._positions:
            raise BadRow(
                f"the prompt has {len(asked.ids):,} tokens, which leaves no room for an answer in "
                f"the model's {self._positions:,} positions. Shorten it."
            )
        part = Part(
            np.array(asked.ids), np.zeros(len(asked.ids), np.bool_), _CONTINUES * asked.continues
        )
        return EncodedRow(
            0, [part], [f"{name} (to continue)" for name in seen] if asked.continues else seen
        )

    def start(self, loaded: "LoadedModel", parts: Sequence[Part]) -> Computation:
        return _Answering(loaded, parts, self._prompter, self._decoding)


class _Answering:
    def __init__(
        self, loaded: "LoadedModel", parts: Sequence[Part], prompter: Prompter, decoding: Decoding
    ) -> None:
        from launcher.models.generation import Prompt, Sampling

        self._parts, self._prompter, self._rows = parts, prompter, decoding.batch_size
        self._generator = loaded.generator(Sampling(decoding.temperature, decoding.top_p))
        seeds = (xxhash.xxh32_intdigest(f"{decoding.seed} {n}".encode()) for n in range(len(parts)))
        self._prompts = [
            Prompt(part.ids, decoding.max_new_tokens, seed)  # type: ignore[arg-type]
            for part, seed in zip(parts, seeds, strict=True)
        ]

    def batches(self) -> Iterator[list[int]]:
        return self._generator.batches(self._prompts, _TOKENS_AT_ONCE, self._rows)

    def results(self, batch: list[int]) -> list[SequenceResult]:
        generator, found = self._generator, []
        answers = generator.generate([self._prompts[number] for number in batch])
        for part, answer in zip((self._parts[n] for n in batch), answers, strict=True):
            after = part.ids.tolist() if part.role == _CONTINUES else ()
            text = self._prompter.text(generator.without_stop(answer), after)
            found.append(SequenceResult(text, cut_off=not generator.has_ended(answer)))
        return found
