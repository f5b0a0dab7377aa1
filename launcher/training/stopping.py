"""What ends or pauses training before its last step, besides a signal and a callback."""

import time
from dataclasses import dataclass

from launcher.runs import length, pausing
from launcher.runs.folder import RunFolder
from launcher.training.checkpoints import TrainState

_SECONDS_BETWEEN_LOOKS = 1


@dataclass
class StopRules:
    run: RunFolder
    patience: int | None
    extended_at: int
    """An extension has the full patience again."""
    pause: pausing.Pause
    noted: set[int]
    """The steps that have been evaluated for the pause."""
    finish_at: int | None
    """The last step, once the ranks have agreed that `finish` was given."""
    looked_at: float = 0.0

    @classmethod
    def read(cls, run: RunFolder, patience: int | None) -> "StopRules":
        extension, pause = length.extension(run), pausing.requested(run)
        extended_at = extension.from_step if extension else 0
        noted = set(pausing.evaluations(run))
        return cls(run, patience, extended_at, pause, noted, length.finish_step(run))

    def pauses(self, step: int) -> bool:
        return self.pause.step is not None and step >= self.pause.step

    def lacks_evaluation(self, step: int) -> bool:
        return (self.pauses(step) or step in self.pause.evaluate_at) and step not in self.noted

    def is_out_of_patience(self, progress: TrainState) -> bool:
        """It follows from the losses, which each checkpoint holds, so there is no count to save."""
        since = max([self.extended_at, *progress.best_first[:1]])
        worse = sum(step > since for step in progress.eval_losses)
        return self.patience is not None and worse >= self.patience

    def finishes(self, step: int) -> bool:
        return self.finish_at is not None and step >= self.finish_at

    def sees_finish(self) -> bool:
        """Whether it was given during this attempt. For rank 0, which tells the others."""
        if self.finish_at is not None or time.monotonic() - self.looked_at < _SECONDS_BETWEEN_LOOKS:
            return False
        self.looked_at = time.monotonic()
        return length.is_finishing(self.run)
