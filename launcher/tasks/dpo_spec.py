"""The description of direct preference optimization."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import PositiveFloat

from launcher.config.task import TaskSpec


class DpoSpec(TaskSpec):
    beta: PositiveFloat = 0.1
    """How strongly the model is held to the reference model, which is the one that the run started
    with."""

    row_format = "launcher.data.preferences"
    encoder = "launcher.data.preference_tokens:PreferenceEncoder"
    implementation = "launcher.tasks.dpo:build"
    predictor = "launcher.inference.answers:AnswerPredictor"
    metrics: ClassVar[Mapping[str, bool]] = {"accuracy": True, "margin": True}
    learning_rates = (1e-5, 1e-6)
    has_reference_model = converses = True

    @property
    def sequences_per_example(self) -> int:
        return 2


SPEC = DpoSpec
