"""An exact search, in which the corpus passes by in chunks.

The rows' own passages are embedded first. They give each query's margin, and stand for their copies
in the corpus, so that a known positive is never met there.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, islice

import numpy as np
import torch
from torch import Tensor

from launcher.config.mining import MineConfig
from launcher.data import corpus
from launcher.inference.search import Retriever
from launcher.mining import progress as kept
from launcher.mining.progress import MiningProgress
from launcher.mining.rows import MinedQuery, key
from launcher.runs.plan import PinnedFile

SECONDS_BETWEEN_SAVES = 60
_QUERIES_AT_ONCE = 1024


@dataclass
class _Pool:
    """Its passages are numbered: the rows' own, and then all of the corpus."""

    own: dict[int, str]
    """By key."""
    ids: dict[int, str | None]
    """Of those that the corpus has too."""
    is_new: np.ndarray
    """For each passage of the corpus, whether it is no copy of an earlier or an own one."""

    @classmethod
    def of(cls, queries: list[MinedQuery], files: list[PinnedFile]) -> "_Pool":
        own: dict[int, str] = {}
        for asked in queries:
            own |= asked.positives | asked.negatives
        ids: dict[int, str | None] = {}

        def keys() -> Iterator[int]:
            for passage in corpus.read(files):
                whole = key(passage.text)
                names = (whole, key(passage.body)) if passage.body != passage.text else (whole,)
                copied = [name for name in names if name in own]
                ids.update({name: passage.id for name in copied if name not in ids})
                yield 0 if copied else whole

        every = np.fromiter(keys(), np.uint64)
        is_new = np.zeros(len(every), np.bool_)
        is_new[np.unique(every, return_index=True)[1]] = True
        return cls(own, ids, is_new & (every != 0))


class _Best:
    """Each query's highest scores so far, with the numbers of their passages."""

    def __init__(self, vectors: Tensor, most: int) -> None:
        self.vectors = vectors
        self.scores = vectors.new_full((len(vectors), most), -math.inf)
        self.numbers = torch.full_like(self.scores, -1, dtype=torch.long)

    def blocks(self, passages: Tensor) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(self.vectors), _QUERIES_AT_ONCE):
            block = slice(start, start + _QUERIES_AT_ONCE)
            yield block, self.vectors[block] @ passages.T

    def add(self, block: slice, scores: Tensor, numbers: Tensor) -> None:
        most = self.scores.shape[1]
        new, places = scores.topk(min(most, scores.shape[1]))
        self.scores[block], order = torch.cat([self.scores[block], new], 1).topk(most)
        self.numbers[block] = torch.cat([self.numbers[block], numbers[places]], 1).gather(1, order)


def search(
    queries: list[MinedQuery],
    files: list[PinnedFile],
    retriever: Retriever,
    settings: MineConfig,
    seed: int,
    progress: MiningProgress,
) -> int:
    """Fill each query's `found`. Returns the number of passages."""
    pool, device = _Pool.of(queries, files), retriever.device
    asked = [(one.row.text, one.row.instruction) for one in queries]
    vectors = torch.cat(list(progress.chunks("queries", asked, retriever.queries)))
    own = torch.cat(list(progress.chunks("passages", [*pool.own.values()], retriever.passages)))
    places = {name: place for place, name in enumerate(pool.own)}
    limits = _limits(queries, vectors, own, places, settings.margin).to(device)
    first, last = settings.ranks
    last = first - 1 + settings.negatives if settings.pick == "top" else last
    depth = settings.depth * any(one.is_held_out for one in queries)
    best, done = _Best(vectors.to(device), max(last, depth, 1)), 0
    if saved := progress.read("best"):
        best.scores, best.numbers, done = saved[0].to(device), saved[1].to(device), int(saved[2])
        print(f"resuming after {done:,} passages of the corpus", flush=True)
    else:
        _search_own(best, queries, own, places, pool.ids if files else None, limits)
    texts = islice(compress(corpus.read(files), pool.is_new), done, None)
    numbers, saved_at = len(own) + torch.from_numpy(np.flatnonzero(pool.is_new)), time.monotonic()
    while chunk := [passage.text for passage in islice(texts, kept.CHUNK)]:
        these = numbers[done : (done := done + len(chunk))].to(device)
        for block, scores in best.blocks(retriever.passages(chunk).to(device)):
            best.add(block, scores.masked_fill_(scores > limits[block, None], -math.inf), these)
        if done == len(numbers) or time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES:
            progress.write("best", best.scores, best.numbers, torch.tensor(done))
            print(f"corpus: {done:,} of {len(numbers):,}", flush=True)
            saved_at = time.monotonic()

    found = best.numbers.masked_fill(best.scores == -math.inf, -1).cpu().numpy()
    chosen = [_chosen(*pair, settings, last, seed) for pair in zip(queries, found, strict=True)]
    _fill(queries, chosen, pool, files)
    return len(numbers) + len(pool.ids if files else pool.own)


def _limits(
    queries: list[MinedQuery],
    vectors: Tensor,
    own: Tensor,
    places: dict[int, int],
    margin: float | None,
) -> Tensor:
    """The highest score that each query's passages may have."""
    limits = torch.full((len(queries),), math.inf)
    for number, asked in enumerate(queries):
        if margin is not None and not asked.is_held_out:
            weakest = (own[[places[name] for name in asked.positives]] @ vectors[number]).min()
            limits[number] = weakest - weakest.abs() * margin
    return limits


def _search_own(
    best: _Best,
    queries: list[MinedQuery],
    own: Tensor,
    places: dict[int, int],
    in_corpus: dict[int, str | None] | None,
    limits: Tensor,
) -> None:
    """A training query is offered the corpus, or else the training rows' passages. A held-out one
    is also offered the held-out rows' passages, its positives among them."""
    device, is_held_out = limits.device, torch.tensor([one.is_held_out for one in queries])
    offered = torch.zeros(2, len(own), dtype=torch.bool)
    offered[:, [places[name] for name in in_corpus or ()]] = True
    barred = []
    for number, asked in enumerate(queries):
        its = [places[name] for name in asked.positives | asked.negatives]
        if asked.is_held_out or in_corpus is None:
            offered[int(asked.is_held_out) :, its] = True
        barred += [(number, place) for place in its if not asked.is_held_out]
    rows, columns = torch.tensor(barred, dtype=torch.long).view(-1, 2).T
    for start in range(0, len(own), kept.CHUNK):
        numbers = torch.arange(start, min(start + kept.CHUNK, len(own)))
        here = (columns >= start) & (columns < start + kept.CHUNK)
        barred_rows, barred_columns = rows[here], columns[here] - start
        for block, scores in best.blocks(own[numbers].to(device)):
            allowed = offered[:, numbers][is_held_out[block].long()]
            these = (barred_rows >= block.start) & (barred_rows < block.stop)
            allowed[barred_rows[these] - block.start, barred_columns[these]] = False
            out = ~allowed.to(device) | (scores > limits[block, None])
            best.add(block, scores.masked_fill_(out, -math.inf), numbers.to(device))


def _chosen(
    asked: MinedQuery, numbers: np.ndarray, settings: MineConfig, last: int, seed: int
) -> list[int]:
    numbers = numbers[numbers >= 0]
    if asked.is_held_out:
        return list(numbers[: settings.depth].tolist())
    numbers = numbers[settings.ranks[0] - 1 : last]
    if len(numbers) > settings.negatives:
        draw = np.random.RandomState([*divmod(seed, 2**32), *divmod(key(asked.row.text), 2**32)])
        numbers = numbers[np.sort(draw.permutation(len(numbers))[: settings.negatives])]
    return list(numbers.tolist())


def _fill(
    queries: list[MinedQuery], chosen: list[list[int]], pool: _Pool, files: list[PinnedFile]
) -> None:
    texts = dict(enumerate((text, pool.ids.get(name)) for name, text in pool.own.items()))
    wanted = {number for own in chosen for number in own}
    passages = enumerate(corpus.read(files), len(pool.own))
    texts |= {number: (one.text, one.id) for number, one in passages if number in wanted}
    for asked, own in zip(queries, chosen, strict=True):
        asked.found = [texts[number] for number in own]
