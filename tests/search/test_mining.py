"""The mine stage, against plain searches and sentence-transformers' miner."""

import json

import pytest
import torch
from sklearn.metrics import ndcg_score

from launcher.errors import InputError
from launcher.inference.search import Retriever
from launcher.merging.stage import merge_run
from launcher.mining import progress, search
from tests import tiny
from tests.driver import Run
from tests.search.cases import HELD_OUT, PAIRS, TEXTS, corpus, mined, sentence_model, similarities
from tests.tasks import cases, peers
from tests.training import runs

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module")
def retriever(tmp_path_factory):
    run = cases.new_run(
        tmp_path_factory.mktemp("retriever"), "embedding", task={"query_instruction": "q: "}
    )
    assert runs.train(run)
    merge_run(run)
    return run.merged


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    run = cases.new_run(tmp_path_factory.mktemp("teacher"), "classifier")
    assert runs.train(run)
    merge_run(run)
    return run.merged


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(progress, "CHUNK", 8)
    monkeypatch.setattr(search, "_QUERIES_AT_ONCE", 4)


def new_run(folder, base, mine, kind="embedding", rows=(PAIRS, HELD_OUT), texts=TEXTS, **task):
    data = {"corpus": corpus(folder, texts)} if texts else {}
    return cases.new_run(folder, kind, base, rows=rows, task=task | {"mine": mine}, data=data)


def written(run, split="train"):
    return list(map(json.loads, (run.mined / f"{split}.jsonl").open()))


@pytest.mark.parametrize("margin", [None, 0.02])
def test_negatives_are_those_of_sentence_transformers(tmp_path, retriever, margin):
    from datasets import Dataset
    from sentence_transformers.util import mine_hard_negatives

    run = mined(new_run(tmp_path, retriever, {"negatives": 3, "ranks": [2, 50], "margin": margin}))
    pairs = Dataset.from_list([{"query": row["query"], "pos": row["pos"][0]} for row in PAIRS])
    options = {"range_min": 1, "range_max": len(TEXTS) - 2, "relative_margin": margin}
    options |= {"query_prompt": "q: ", "num_negatives": 3, "verbose": False}
    expected = {row["query"]: [] for row in PAIRS}
    for row in mine_hard_negatives(pairs, sentence_model(retriever), corpus=TEXTS, **options):
        expected[row["query"]].append(row["negative"])
    rows = written(run)
    assert {row["query"]: row["neg"] for row in rows} == expected
    assert sum(map(len, expected.values())) > len(PAIRS)
    for row in rows:
        assert [TEXTS[int(name[1:])] for name in row.get("mined_ids", ())] == row["neg"]
    assert written(run, "eval") == [row | {"neg": []} for row in HELD_OUT]
    assert not run.checkpoints.exists()


@pytest.mark.parametrize("has_corpus", [True, False])
def test_a_known_positive_is_never_taken(tmp_path, retriever, has_corpus):
    query, [own], [other] = PAIRS[0]["query"], PAIRS[0]["pos"], PAIRS[1]["pos"]
    rows = [*PAIRS, {"query": query.upper(), "pos": [other], "neg": ["given"]}]
    texts = [*TEXTS, own.upper(), f" {other}\n", TEXTS[0]] * has_corpus
    mine = {"negatives": 100, "margin": None}
    first, *_, last = written(
        mined(new_run(tmp_path, retriever, mine, rows=(rows, HELD_OUT), texts=texts))
    )
    pool = TEXTS if has_corpus else [row["pos"][0] for row in PAIRS] + ["given"]
    assert sorted(first["neg"]) == sorted(set(pool) - {own, other})
    assert last["neg"][0] == "given"
    assert set(last["neg"]) == {*first["neg"], "given"}


def test_mining_goes_on_where_it_was_killed(tmp_path, retriever, monkeypatch):
    mine = {"negatives": 3, "pick": "random", "ranks": [1, 20], "margin": None}
    whole, run = (new_run(tmp_path / name, retriever, mine) for name in "ab")
    mined(whole)
    monkeypatch.setattr(search, "SECONDS_BETWEEN_SAVES", 0)
    embed, seen = Retriever.passages, []

    def dying(self, texts):
        if len(seen) == limit:
            raise KeyboardInterrupt
        seen.append(texts)
        return embed(self, texts)

    monkeypatch.setattr(Retriever, "passages", dying)
    for limit in (1, 5):  # noqa: B007
        with pytest.raises(KeyboardInterrupt):
            mined(run)
    limit = None
    assert written(mined(run)) == written(whole)
    assert sorted(text for texts in seen for text in texts) == sorted(TEXTS)


def test_a_reranker_trains_from_pairs_and_is_scored_on_the_retrievers_top(
    tmp_path, retriever, teacher
):
    mine = {"model": str(retriever), "teacher": str(teacher), "negatives": 2, "depth": 30}
    run = mined(new_run(tmp_path, None, mine | {"margin": None}, "classifier", distill=True))
    row = written(run)[0]
    with torch.no_grad():
        taught = peers.scores(peers.classifier(teacher), teacher, row, None)
    assert row["pos_scores"] + row["neg_scores"] == pytest.approx(taught.tolist(), abs=1e-5)
    assert runs.train(run)
    merge_run(run)
    line, model = runs.metrics(run)[-1], peers.classifier(run.merged)

    first = similarities(sentence_model(retriever), [row["query"] for row in HELD_OUT], TEXTS)
    relevant = torch.tensor([[float(text in row["pos"]) for text in TEXTS] for row in HELD_OUT])
    with torch.no_grad():
        every = ({"query": row["query"], "pos": TEXTS, "neg": []} for row in HELD_OUT)
        second = torch.stack([peers.scores(model, run.merged, row, None) for row in every])
    is_missed = first < first.topk(30).values[:, -1:]
    assert 0 < relevant[is_missed].sum() < relevant.sum()
    assert line["eval_retriever_ndcg@10"] == pytest.approx(ndcg_score(relevant, first, k=10))
    reranked = second.masked_fill(is_missed, -1e9)
    assert line["eval_ndcg@10"] == pytest.approx(ndcg_score(relevant, reranked, k=10))
    assert line["eval_pool_size"] == 30


@pytest.mark.parametrize(
    ("kind", "mine", "message"),
    [
        ("classifier", None, "To have them found, set task.mine.model"),
        ("classifier", True, "task.mine.model: .* is no bi-encoder"),
        ("embedding", {"model": "/nowhere"}, "task.mine.model: there is no folder"),
        ("embedding", {"teacher": "BASE"}, "task.mine.teacher: .* gives a pair no single score"),
    ],
)
def test_a_mistake_is_named_before_the_queue(tmp_path, kind, mine, message):
    from launcher.checks.plan import check
    from launcher.config.schema import Config

    base = str(cases.base(tmp_path / "base", "bert"))
    mine = json.loads(json.dumps(mine).replace("BASE", base))
    task = cases.KINDS[kind][1] | {"mine": mine, "distill": "teacher" in str(mine)}
    data = {"train": str(tiny.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)), "cache": tmp_path}
    with pytest.raises(InputError, match=message) as error:
        check(Config(output=tmp_path / "run", model={"name": base}, task=task, data=data))
    assert len(error.value.problems) == 1


@pytest.mark.slurm
def test_one_submission_mines_trains_and_evaluates(tmp_path, cluster, retriever):
    pairs = str(tiny.write_jsonl(tmp_path / "pairs.jsonl", PAIRS + HELD_OUT))
    data = {"train": pairs, "eval": None, "eval_size": 5, "corpus": corpus(tmp_path)}
    task = {"type": "reranker", "mine": {"model": str(retriever), "margin": None, "depth": 40}}
    slurm = {"nodes": 1, "partition": "batch", "cpus_per_task": 1}
    sections = {"data": data, "task": task, "slurm": slurm, "evaluate": True}
    run = Run(tmp_path, cases.base(tmp_path / "base", "bert"), cluster, steps=3, **sections)
    run.submit()
    run.wait_for_end("evaluate")
    status = run.status()
    assert [one["name"] for one in status["stages"]] == ["mine", "train", "evaluate"]
    assert len({one["job"] for one in status["stages"]}) == 3
    scored = json.loads((run.path / "state/evaluation.json").read_text())["metrics"]["candidate"]
    expected = {name[5:]: value for name, value in status["eval_metrics"].items()}
    assert scored == pytest.approx(expected, abs=1e-4)
    assert "pool_size 40" in run.cli("status", run.path)
    other = tiny.write_jsonl(tmp_path / "other.jsonl", cases.queries(4, seed=5))
    run.cli("evaluate", run.path, f"data.eval={other}", "slurm=null")
    run.cli("report", run.path)
    page = (run.path / "report.html").read_text()
    assert "Reranking takes ndcg@10 from" in page
    assert "On 5 held-out rows." in page and "On 4 held-out rows." in page and str(other) in page
