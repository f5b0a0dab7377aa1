"""Encodes batches of records on several processes, in order and with few of them in memory."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from launcher import forked
from launcher.data.encoders import AnyEncoder
from launcher.data.formats import Record
from launcher.data.tokens import Encoded
from launcher.errors import RunError

_MOST = 32
"""The one process that reads the files cannot feed more."""

_encoder: AnyEncoder


def count(size: int) -> int:
    """How many processes to use for this many bytes of text."""
    cpus = len(os.sched_getaffinity(0))
    # Not every cluster confines a job to the CPUs that it asked for.
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK") or cpus)
    return max(1, min(cpus, granted, _MOST, size // 2**20))


def encode(
    encoder: AnyEncoder, batches: Iterable[tuple[int, list[Record]]], processes: int
) -> Iterator[Encoded]:
    # The tokenizer's own threads would take every core of the node, and do not survive a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if processes == 1:
        yield from (encoder.encode(*batch) for batch in batches)
        return
    # Forked workers share the tokenizer, and are spared some seconds of imports each.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(processes, context, _start, (encoder,))
    pending: deque[Future[Encoded]] = deque()
    try:
        for batch in batches:
            pending.append(pool.submit(_encode, *batch))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise RunError("A process that was tokenizing was killed, perhaps for memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(encoder: AnyEncoder) -> None:
    global _encoder
    _encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    forked.bind_to_parent()


def _encode(file: int, records: list[Record]) -> Encoded:
    return _encoder.encode(file, records)
