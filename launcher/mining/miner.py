"""From a run's rows to its `mined` folder: `python -m launcher.mining.miner RUN`."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import atomic, events, imports, manifest
from launcher.cluster import environment
from launcher.compat import needless
from launcher.config.schema import Config
from launcher.data import mined, sources
from launcher.data.mined import Mining
from launcher.data.retrieval import Labelled, Query
from launcher.errors import InputError
from launcher.inference.search import Retriever, Teacher
from launcher.mining import needs, rows
from launcher.mining.rows import MinedQuery, MinedRow
from launcher.mining.stage import FAULT
from launcher.privacy import Readers
from launcher.runs import faults, warnings
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan, Topology

if TYPE_CHECKING:
    import torch

    from launcher.mining.progress import MiningProgress


def mine(run: RunFolder, device: "torch.device") -> None:
    from launcher.mining.progress import MiningProgress
    from launcher.mining.search import search

    config, plan = run.config(), run.plan()
    settings, data, fingerprint = config.task.mining, plan.data, needs.fingerprint(config, plan)
    assert settings
    sources.verify(data)
    progress = MiningProgress.of(run, fingerprint, [file.path for file in data.inputs])
    found, queries = rows.read(config, data)
    size = 0
    if queries:
        # A row's instruction is meant for the model that is trained.
        is_own = not (settings.model or config.task.reranks)
        retriever = Retriever(needs.retriever(config, plan), device, is_own)
        size = search(queries, data.corpus, retriever, settings, config.train.seed, progress)
        del retriever
    found = _with_negatives(config, list(rows.completed(found)))
    if teacher := needs.teacher(config, plan):
        _add_scores(found, Teacher(teacher, device), progress)
    sources.verify(data)
    summary = _summary(queries, size, settings.negatives)
    _publish(run, plan, found, Mining(fingerprint=fingerprint, files=[], summary=summary))
    progress.remove()


def _with_negatives(config: Config, found: list[MinedRow]) -> list[MinedRow]:
    """Without the rows that the task could not learn from."""

    def teaches(one: MinedRow) -> bool:
        needs_one = config.task.reranks or config.train.batch_size == 1
        has_one = one.row.negatives or isinstance(one.row, Labelled)
        return bool(one.is_held_out or has_one or not needs_one)

    kept = list(filter(teaches, found))
    if all(one.is_held_out for one in kept):
        raise InputError(
            "task.mine: no negative was found for any row. Give more passages in data.corpus, or "
            "lower task.mine.margin or the first of task.mine.ranks."
        )
    if lost := len(found) - len(kept):
        events.warn(
            f"task.mine: rows for which no negative was found, and that are left out: {lost:,}."
        )
    return kept


def _add_scores(found: list[MinedRow], teacher: Teacher, progress: "MiningProgress") -> None:
    def pairs(some: Sequence[Query]) -> "torch.Tensor":
        return teacher.scores([(r.text, [p.text for p in r.positives + r.negatives]) for r in some])

    chunks = progress.chunks("rows scored", [one.row for one in found], pairs)
    scores = (
        score for chunk in chunks for score in chunk.numpy().astype(str).astype(float).tolist()
    )
    for one in found:
        for side in (one.row.positives, one.row.negatives):
            side[:] = [passage._replace(score=next(scores)) for passage in side]


def _summary(queries: list[MinedQuery], size: int, wanted: int) -> str:
    counts = [len(one.found) for one in queries if not one.is_held_out]
    if short := sum(count < wanted for count in counts):
        events.warn(
            f"task.mine: {short:,} of {len(counts):,} queries got fewer than {wanted} negatives."
        )
    return f"Mined {sum(counts):,} negatives for {len(counts):,} queries from {size:,} passages."


def _publish(run: RunFolder, plan: Plan, found: list[MinedRow], record: Mining) -> None:
    earlier = manifest.survey_as(mined.KIND, run.mined)
    if earlier.sizes and not (earlier.changed or earlier.foreign):
        manifest.remove(run.mined, earlier.sizes)
    if os.path.lexists(run.mined) and not (run.mined.is_dir() and not any(run.mined.iterdir())):
        events.warn(f"{run.mined} held other files, and is now {run.set_aside(run.mined)}.")
    for leftover in atomic.leftovers(run.mined):
        manifest.remove(leftover, list(manifest.names(leftover)))
    readers = Readers.of((file.path for file in plan.data.inputs), run.mined)
    with atomic.new_folder(run.mined) as folder:
        readers.restrict(folder)
        record.files = rows.write(folder, found, plan.data)
        manifest.write(folder, mined.KIND, None, fingerprint=record.fingerprint)
        readers.restrict_all(folder)
        run.write(mined.RECORD, record)


def main(run: RunFolder) -> int:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It ends with its parent.
    environment.settle_in(1)
    try:
        planned = run.plan().topology
        one = Topology(nodes=1, ranks_per_node=1, gpus=bool(planned and planned.gpus))
        with imports.quickly():
            from launcher.distributed import devices

            device = devices.working_device(0, one)
            needless.import_transformers()
        with events.listening(warnings.recorder(run)):
            mine(run, device)
    except Exception as error:
        run.write(FAULT, faults.traced(error))
        return 1
    return 0


if __name__ == "__main__":
    code = main(RunFolder(Path(sys.argv[1])))
    sys.stdout.flush()
    os._exit(code)
