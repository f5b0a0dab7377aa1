"""Which passages count against a query."""

import math
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from launcher.data.cache import Part, Prepared
from launcher.data.queries import Row
from launcher.tasks.embedding import Embedding
from tests import tiny
from tests.tasks import cases


def candidates(folder, llama, rows, **sections):
    """How many passages each query picks from: with equal embeddings, its loss is their log."""
    run = cases.new_run(folder, "embedding", llama, rows=(rows, rows), **sections)
    examples = Prepared(run.plan().data.cache).train
    places = list(range(len(examples)))
    pooled = SimpleNamespace(batcher=SimpleNamespace(mode="packed", chunk=1))
    work = Embedding(pooled, run.config()).work(examples, places, 1)
    losses = work.losses(torch.ones(len(work.samples.lengths), 4), places)
    return [round(math.exp(loss), 3) for loss in losses], len(work.samples.lengths)


def test_a_copy_of_a_querys_positive_is_not_its_negative(llama, tmp_path):
    rows = [
        {"query": "q1", "pos": ["a"], "neg": ["a", "x"]},
        {"query": "q2", "pos": ["a"], "neg": ["y"]},
        {"query": "q3", "pos": ["b"], "neg": ["a"]},
        {"query": "q4", "pos": ["x", "y", "b"], "neg": []},
    ]
    counts, embedded = candidates(tmp_path, llama, rows[:3])
    assert counts == [4, 4, 6] and embedded == 7
    counts, _ = candidates(tmp_path / "other", llama, rows)
    assert counts[3] == 4  # Its own, and "a" three times.


def test_classification_rows_have_only_their_own_negatives(llama, tmp_path):
    rows = cases.queries(4)
    alone = tiny.write_jsonl(tmp_path / "intents-no_in_batch_neg.jsonl", rows[:2])
    others = tiny.write_jsonl(tmp_path / "search.jsonl", rows[2:])
    counts, _ = candidates(tmp_path, llama, rows, data={"train": [str(alone), str(others)]})
    assert counts == [3, 3, 12, 12]


def test_each_step_draws_its_own_group_from_all_of_a_rows_passages():
    passages = [Part((), (), text=number) for number in range(6)]
    row = Row(None, passages[:2], passages[2:], set())
    groups = [row.drawn(3, 0, step, 5) for step in range(400)]
    assert all(g[0] in row.positives and len({*g[1:]} & {*row.negatives}) == 2 for g in groups)
    drawn = Counter(passage for group in groups for passage in group)
    assert drawn == pytest.approx(dict.fromkeys(row.positives + row.negatives, 200), abs=40)
    assert groups[:9] == [row.drawn(3, 0, step, 5) for step in range(9)]
    assert groups[:9] != [row.drawn(3, 1, step, 5) for step in range(9)]
