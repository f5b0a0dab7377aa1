"""The description of training a reward model."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import NonNegativeFloat

from launcher.config.task import ModelKind, TaskSpec

if TYPE_CHECKING:
    from launcher.config.schema import Config


class RewardSpec(TaskSpec):
    margin: NonNegativeFloat = 0.0
    """By how much the chosen answer should outscore the rejected one. A row's own `margin` takes
    precedence."""
    center_rewards: NonNegativeFloat = 0.0
    """The weight of a term that keeps each pair's scores around zero, such as 0.01."""

    row_format = "launcher.data.preferences"
    encoder = "launcher.data.label_tokens:RewardEncoder"
    implementation = "launcher.tasks.reward:build"
    predictor = "launcher.inference.labels:RewardPredictor"
    metrics: ClassVar[Mapping[str, bool]] = {"accuracy": True, "margin": True}
    learning_rates = (1e-4, 1e-5)

    @property
    def sequences_per_example(self) -> int:
        return 2

    def model_kind(self, model: Any) -> ModelKind:
        return "SEQ_CLS"

    def head(self, config: "Config", model: Any, data: Any, init_from: Any) -> Any:
        from launcher.artifacts import heads, kinds

        pad = kinds.pad_token(model)
        return heads.ClassifierHead(
            problem="regression", labels=["score"], pad_token_id=pad, scores_answers=True
        )

    def parse_row(self, config: "Config", file: Any, value: Any, ledger: Any) -> Any:
        from launcher.data import preferences

        rest, _ = preferences.margin(config.data.ignore_columns, value)
        return preferences.parse(rest, file.columns, ledger)


SPEC = RewardSpec
