"""One rank of the doctor's job: `python -m launcher.doctor.rank FOLDER ATTEMPT`.

It takes its device and meets the others as any rank does, and then runs the checks that are left.
"""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import imports
from launcher.doctor.folder import Scratch
from launcher.runs.folder import RunFolder
from launcher.stages.rank import Rank

if TYPE_CHECKING:
    from launcher.distributed.world import World


class DoctorRank(Rank):
    def train(self, world: "World") -> None:
        scratch = Scratch(self.run.path)
        with imports.quickly():
            from launcher.doctor import network

        network.examine(scratch, world, self.attempt)
        with imports.quickly():
            from launcher.doctor.training import TrainingTrial

        TrainingTrial(scratch, self.config, world, self.control).examine()


if __name__ == "__main__":
    own_rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    DoctorRank(RunFolder(Path(sys.argv[1])), int(sys.argv[2]), own_rank).main()
