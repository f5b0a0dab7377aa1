"""How the job will batch its examples, found on a small copy of the model."""

from typing import Any

import torch

from launcher.artifacts.kinds import Kind
from launcher.models.batchable import without_votes
from launcher.runs.batching import Batching
from launcher.tasks.classifier import Classifier
from launcher.tasks.pooling import Pooled
from launcher.tasks.sft import Sft


@without_votes()
def planned_batching(model: Any, kind: Kind) -> Batching:
    """`model` is float32 and on the CPU. Its attention may be left replaced."""
    if kind == "SEQ_CLS":
        return Classifier.batching
    model.eval()
    given = torch.float32, torch.device("cpu")
    if kind == "FEATURE_EXTRACTION":
        pooled = Pooled(model, "mean", *given)
        return pooled.choose_batching(pooled)
    language = Sft(model, *given)
    language.verify(language.module)
    return language.batching
