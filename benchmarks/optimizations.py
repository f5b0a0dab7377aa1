"""What each optimization is worth on a CPU: speed and memory with one thing changed.

python -m benchmarks.optimizations DATA [CHANGE ...] [--steps N]
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks import turns
from benchmarks.turns import MIB, spread
from launcher.config.kernels import KERNEL_NAMES


class Change(NamedTuple):
    overrides: tuple[str, ...] = ()
    code: str = ""
    """Python that each rank runs first."""
    variables: dict[str, str] | None = None


CHANGES = {
    "nothing": Change(),
    "no-sharing": Change(
        code="from launcher.tasks.sft import Sft; Sft._try_sharing = lambda *_: False"
    ),
    "no-kernels": Change(("engine.kernels=none",)),
    "compiled": Change((f"engine.kernels=[{','.join(KERNEL_NAMES)}]",)),
    "plain-malloc": Change(variables={"GLIBC_TUNABLES": ""}),
    "no-spinning": Change(variables={"OMP_WAIT_POLICY": "PASSIVE"}),
}
_IN_RANKS = """import os
if "RANK" in os.environ:
    from launcher.cluster.environment import settle_in
    settle_in(1)
    {}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("changes", nargs="*", default=list(CHANGES), help=", ".join(CHANGES))
    parser.add_argument("--model", default=turns.MODEL)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=4, help="timed ones, after the first")
    options = parser.parse_intermixed_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as name:
        folder, trainers = Path(name), {}
        config = turns.write_config(
            folder,
            options.model,
            options.data,
            batch_size=options.batch_size,
            steps=1 + options.steps,
        )
        for change in dict.fromkeys(["nothing", *options.changes]):
            overrides, code, variables = CHANGES[change]
            (folder / change).mkdir()
            (folder / change / "sitecustomize.py").write_text(_IN_RANKS.format(code))
            trainers[change] = turns.launcher(config, folder / change / "run", overrides)
            path = os.pathsep.join([str(folder / change), *sys.path])
            trainers[change].environment = (variables or {}) | {
                "PYTHONPATH": path,
                "TORCHINDUCTOR_CACHE_DIR": str(folder / change / "compiled"),  # It starts empty.
            }
        peaks = turns.alternate(trainers, range(1, options.steps + 2))
        gap = turns.largest_gap(trainers.values())
    rows = []
    for change, trainer in trainers.items():
        pairs = zip(trainers["nothing"].seconds[1:], trainer.seconds[1:], strict=True)
        speed = spread((usual / own for usual, own in pairs), 2)
        rows.append(
            [f"`{change}`", speed, f"{peaks[change] / MIB:,.0f}", f"{trainer.seconds[0]:.0f}"]
        )
    turns.print_table(["Change", "Speed", "Peak MiB", "Seconds to step 1"], rows)
    turns.require_agreement(gap)


if __name__ == "__main__":
    main()
