"""The same facts give the same training and scores, as pairs or as lists."""

import math

import pytest

from tests.tasks import cases
from tests.training import runs

LISTS = [
    {"query": row["query"], "pos": row["pos"][: 4 - n % 2], "neg": row["neg"]}
    for n, row in enumerate(cases.queries(4, positives=4, negatives=1))
]
PAIRS = [row | {"pos": [passage]} for row in LISTS for passage in row["pos"]]


def start(folder, kind, held_out, **options):
    run = cases.new_run(
        folder, kind, rows=(cases.queries(6, 5), held_out), train={"steps": 1}, **options
    )
    runs.train(run)
    return runs.metrics(run)[0]


@pytest.mark.parametrize("kind", ["embedding", "classifier"])
def test_pairs_are_scored_as_lists_are(tmp_path, kind):
    lists, pairs = (
        start(tmp_path / name, kind, rows) for name, rows in (("a", LISTS), ("b", PAIRS))
    )
    assert pairs == pytest.approx(lists, abs=1e-6)
    assert {"eval_loss", "eval_mrr", "eval_ndcg@10"} <= pairs.keys()


def test_pairs_that_share_a_query_are_not_each_others_negatives(tmp_path):
    pairs = [{"anchor": row["query"], "positive": row["pos"][0]} for row in PAIRS]
    train = {"steps": 40, "batch_size": len(pairs), "learning_rate": 1e-2}
    run = cases.new_run(tmp_path, "embedding", rows=(pairs, pairs), train=train)
    runs.train(run)
    assert runs.column(run, "loss")[-1] < math.log(3) / 10
    assert runs.column(run, "eval_mrr")[-1] == 1


def test_negative_that_another_row_calls_a_positive_is_none(tmp_path):
    from launcher.data.cache import Prepared
    from launcher.data.queries import Row

    given = [
        {"query": "q", "pos": ["a"], "neg": ["b", "c"]},
        {"query": "q", "pos": ["b"], "neg": ["c"]},
    ]
    run = cases.new_run(tmp_path, "classifier", rows=(given, cases.queries(2)))
    examples = Prepared(run.plan().data.cache).train
    first, second = (Row.of(examples, n) for n in range(2))
    assert [one.text for one in first.negatives] == [one.text for one in second.negatives]
    assert len(Row.of(examples.subset([0]), 0).negatives) == 2


def test_passages_that_are_cut_inside_a_shared_header_are_not_found(tmp_path):
    held_out = [
        {"anchor": f"query {n}", "positive": "Dear reader, " * 5 + str(n)} for n in range(10)
    ]
    scores = start(tmp_path, "embedding", held_out, task={"passage_max_length": 40})
    assert (scores["eval_recall@1"], scores["eval_mrr"]) == (0, pytest.approx(0.1))
    assert scores["eval_loss"] == pytest.approx(math.log(10))
