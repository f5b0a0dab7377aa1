"""The bytes that cross between two nodes in a step, read from the test cluster's interfaces.

sudo python -m benchmarks.traffic DATA [CASE ...]
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import turns
from benchmarks.turns import MIB
from launcher.runs.folder import RunFolder, Setup
from launcher.sizing.strategy import USABLE, engine_name
from tests import testbed

CASES = {
    "auto": [],
    "auto-2": ["engine.ranks_per_node=2"],
    "auto-tight": ["engine.ranks_per_node=2", "slurm.memory={too_little}M"],
    "zero3": ["engine.type=zero3"],
}
BATCH_SIZE, STEPS = 8, 2
# Short rows and a small budget make several micro-batches, which must not add to the traffic.
SMALL = ["data.max_length=128", "engine.token_budget=128", "engine.activation_checkpointing=false"]


def crossed(cluster: testbed.Cluster) -> int:
    """Both ways, with the packets' headers and Slurm's own messages."""
    table = cluster.run("cat", "/proc/net/dev", host="node2")
    counters = next(line.split(":")[1].split() for line in table.splitlines() if "eth0" in line)
    return int(counters[0]) + int(counters[8])


def measure(
    cluster: testbed.Cluster, config: Path, case: str, too_little: int
) -> tuple[turns.Trainer, list[str]]:
    run, overrides = (
        config.parent / case,
        [one.format(too_little=too_little) for one in CASES[case]],
    )
    trainer = turns.launcher(config, run, [*SMALL, "slurm.nodes=2", *overrides, "--wait"])
    trainer.command = [*cluster.on("login"), *trainer.command]
    marks = [crossed(cluster)]
    trainer.resume()
    # The step after the last mark keeps the final checkpoint out of the count.
    for step in (1, STEPS):
        trainer.wait_for(step)
        marks.append(crossed(cluster))
    trainer.finish()
    folder = RunFolder(run)
    setup, adapter = folder.read("setup", Setup), 4 * folder.plan().size.trainable
    each = (marks[2] - marks[1]) / (STEPS - 1)
    return trainer, [
        f"`{case}`",
        engine_name(setup.choice.engine),
        f"2 x {setup.ranks // 2}",
        f"{each / MIB:,.1f}",
        f"{each / adapter:,.2f}",
        f"{(marks[1] - marks[0]) / MIB:,.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--model", default=turns.MODEL)
    options = parser.parse_intermixed_args()
    if missing := testbed.what_is_missing():
        sys.exit(missing)
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:
        folder = Path(name)
        config = turns.write_config(
            folder, options.model, options.data, batch_size=BATCH_SIZE, steps=STEPS + 1
        )
        # This also fetches the model, which the cluster has no route to.
        replica = turns.plan(config, SMALL)["memory_per_device"]["ddp"]
        too_little = int(2 * replica / USABLE / MIB) - 1  # For two replicas on a node.
        os.environ["HF_HUB_OFFLINE"] = "1"
        cluster = testbed.Cluster(folder / "cluster")
        try:
            cluster.start()
            trainers, rows = zip(
                *(measure(cluster, config, c, too_little) for c in options.cases), strict=True
            )
        finally:
            cluster.stop()
        header = ["Case", "Engine", "Ranks", "MiB per step", "Times the adapter", "MiB to step 1"]
        turns.print_table(header, rows)
        turns.require_agreement(turns.largest_gap(trainers))


if __name__ == "__main__":
    main()
