"""The description of direct preference optimization."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from launcher.config.fields import Conflict
from launcher.config.task import TaskSpec

if TYPE_CHECKING:
    from launcher.config.schema import Config


class DpoSpec(TaskSpec):
    loss: Literal["sigmoid", "orpo", "simpo"] = "sigmoid"
    """DPO's own loss, which is the default, or one of two that need no reference model."""
    beta: PositiveFloat = 0.1
    """How strongly the model is held to the reference model, which is the one that the run started
    with. For `orpo` it weighs the odds ratio, and for `simpo` it scales the gap and is 2."""
    gamma: NonNegativeFloat = 0.5
    """The margin that `simpo` aims for."""

    row_format = "launcher.data.preferences"
    encoder = "launcher.data.preference_tokens:PreferenceEncoder"
    implementation = "launcher.tasks.dpo:build"
    predictor = "launcher.inference.answers:AnswerPredictor"
    metrics: ClassVar[Mapping[str, bool]] = {"accuracy": True, "margin": True}
    learning_rates = (1e-5, 1e-6)
    converses = True

    @model_validator(mode="before")
    @classmethod
    def _simpo_has_its_own_scale(cls, given: Any) -> Any:
        is_simpo = isinstance(given, dict) and given.get("loss") == "simpo"
        return {"beta": 2.0} | given if is_simpo else given

    @property
    def has_reference_model(self) -> bool:
        return self.loss == "sigmoid"

    def learning_rate(self, full: bool) -> float:
        """ORPO is supervised fine-tuning too, and starts from a base that has had none."""
        return (5e-5, 5e-6)[full] if self.loss == "orpo" else self.learning_rates[full]

    def conflicts(self, config: "Config") -> Iterator[Conflict]:
        if self.loss != "simpo" and self.gamma != DpoSpec.model_fields["gamma"].default:
            yield ("task.gamma", "task.loss"), f"is for simpo, but task.loss is {self.loss}."

    @property
    def sequences_per_example(self) -> int:
        return 2


SPEC = DpoSpec
