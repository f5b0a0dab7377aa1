"""A classifier's predictions are labels, and a reward model's are scores."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from launcher.data import labels, preferences, shapes
from launcher.data.cache import Part
from launcher.data.cells import BadRow
from launcher.data.label_tokens import LabelEncoder
from launcher.data.ledger import LenientLedger
from launcher.data.tokens import Encoder
from launcher.inference.passes import SortedPasses
from launcher.inference.predictor import Computation, Decoding, EncodedRow
from launcher.inference.trained import Trained

if TYPE_CHECKING:
    from launcher.inference.loading import LoadedModel


class LabelPredictor:
    def __init__(self, trained: Trained, decoding: Decoding) -> None:
        assert trained.plan.model.head
        self._head, self._rows = trained.plan.model.head, decoding.batch_size
        self._encoder = LabelEncoder(trained.config, trained.plan.model, trained.plan.data)
        self.new_token_ids = self._encoder.new_token_ids

    def encode(self, record: dict[str, Any], columns: dict[str, str]) -> EncodedRow:
        texts = labels.texts_of(record, columns)
        return EncodedRow(0, [self._encoder.in_use([*texts.values()])[0]], [*texts])

    def start(self, loaded: "LoadedModel", parts: Sequence[Part]) -> Computation:
        return SortedPasses(parts, _classifier(loaded), self._rows, meaning=self._label)

    def _label(self, logits: Any) -> Any:
        if self._head.problem == "regression":
            return logits
        names, own = self._head.labels, np.atleast_1d(logits)
        if self._head.problem == "single_label":
            probability = 1 / np.exp(own - own.max()).sum()
            return {"label": names[own.argmax()], "probability": round(float(probability), 6)}
        chosen = [place for place in np.argsort(-own, kind="stable") if own[place] > 0]
        return {
            "labels": [names[place] for place in chosen],
            "probabilities": [round(float(1 / (1 + np.exp(-own[place]))), 6) for place in chosen],
        }


class RewardPredictor:
    def __init__(self, trained: Trained, decoding: Decoding) -> None:
        self._rows = decoding.batch_size
        self._encoder = Encoder(trained.config, trained.plan.model, trained.plan.data)
        self.new_token_ids = self._encoder.new_token_ids

    def encode(self, record: dict[str, Any], columns: dict[str, str]) -> EncodedRow:
        filled = [name for name, cell in record.items() if cell is not None]
        if preferences.is_header(filled, columns):
            pair = preferences.parse(record, columns, LenientLedger())
            return EncodedRow({"chosen": 0, "rejected": 1}, [*map(self._part, pair)], [])
        if isinstance(row := shapes.parse(record, columns, LenientLedger()), str):
            raise BadRow("a score is of a prompt and its answer, but the row has only a text.")
        return EncodedRow(0, [self._part(row)], [])

    def start(self, loaded: "LoadedModel", parts: Sequence[Part]) -> Computation:
        return SortedPasses(parts, _classifier(loaded), self._rows)

    def _part(self, row: shapes.Conversation) -> Part:
        ids = np.array(self._encoder.whole(row)[: self._encoder.max_length])
        return Part(ids, np.zeros(len(ids), np.bool_))


def _classifier(loaded: "LoadedModel") -> Any:
    from launcher.tasks.classifier import Classifier

    return Classifier(loaded.model, loaded.dtype, loaded.device)
