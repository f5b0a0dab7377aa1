"""The description of supervised fine-tuning."""

from typing import TYPE_CHECKING, Any

from launcher.config.fields import Reference
from launcher.config.task import TaskSpec

if TYPE_CHECKING:
    from launcher.config.schema import Config


class SftSpec(TaskSpec):
    loss: Reference | None = None
    """Your function, as `file.py:name`, that takes the trained tokens and returns a loss for each.
    The default is cross-entropy."""

    row_format = "launcher.data.shapes"
    encoder = "launcher.data.tokens:Encoder"
    implementation = "launcher.tasks.sft:build"
    predictor = "launcher.inference.answers:AnswerPredictor"
    is_default = trains_on_prompts = splits_documents = generates_answers = converses = True
    has_telling_columns = False

    @property
    def references(self) -> dict[str, str]:
        return {"task.loss": self.loss} if self.loss else {}

    def try_user_code(self, config: "Config", model: Any, data: Any, vocabulary: int) -> None:
        from launcher.tasks.token_loss import TokenLoss

        TokenLoss.of(config, vocabulary)


SPEC = SftSpec
