"""The `trackers:` section."""

from typing import Literal

from pydantic import Field

from launcher.config.fields import Section

Tracker = Literal["tensorboard", "wandb", "mlflow"]


class TrackersConfig(Section):
    """Where metrics are sent, besides `metrics.jsonl`. None of these can fail the training."""

    use: list[Tracker] | Tracker = Field(default_factory=list)
    """The tracker to use, or a list of them. Each needs the extra of its name, and reads its own
    environment variables."""
    project: str | None = None
    """The name of the W&B project and the MLflow experiment. The default comes from their
    environment variables, or else is `launcher`."""
    name: str | None = Field(default=None, min_length=1)
    """The name of the run in W&B and MLflow. The default is the name of the run folder."""

    @property
    def names(self) -> list[Tracker]:
        return [self.use] if isinstance(self.use, str) else list(dict.fromkeys(self.use))
