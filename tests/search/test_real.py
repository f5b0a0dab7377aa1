"""From XQuAD's pairs and corpus alone to a bi-encoder and a reranker, on the test cluster."""

import json

import pytest

from launcher.artifacts import hub
from tests import tiny
from tests.driver import Run

pytestmark = [pytest.mark.slow, pytest.mark.slurm]

BI_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def test_mining_and_reranking_improve_the_search(cluster, real_data, tmp_path):
    data = {"corpus": str(real_data / "retrieval/xquad_corpus.jsonl")}
    for split, name in (("train", "train"), ("eval", "test")):
        rows = map(json.loads, (real_data / f"retrieval/xquad_{name}.jsonl").open())
        pairs = [{"query": row["query"], "pos": row["pos"]} for row in rows]
        data[split] = str(tiny.write_jsonl(tmp_path / f"{split}.jsonl", pairs))

    def trained(name, model, task, **train):
        hub.pin(model, modules=True)  # The cluster has no route to the hub.
        sections = {"data": data, "task": task, "adapter": {"r": 16}, "merge": True}
        sections |= {"slurm": {"nodes": 1, "time": "30m"}, "engine": {"token_budget": 1024}}
        run = Run(tmp_path / name, model, cluster, train=train, **sections)
        run.finish(run.launch("submit", run.config, "--wait"), timeout=1800)
        before, after = (line for line in run.lines() if "eval_loss" in line)
        print(name, run.status()["warnings"], before, after, sep="\n")
        return run, before, after

    settings = {"steps": 32, "batch_size": 32, "learning_rate": 5e-4}
    task = {"type": "embedding", "group_size": 3}
    trained("pairs", BI_ENCODER, task, **settings)
    run, base, mined = trained("mined", BI_ENCODER, task | {"mine": True}, **settings)
    mine = {"model": str(run.path / "merged"), "depth": 10}
    task = {"type": "reranker", "group_size": 4, "mine": mine}
    *_, last = trained("reranker", CROSS_ENCODER, task, steps=32, batch_size=8, learning_rate=2e-4)
    assert last["eval_retriever_ndcg@10"] == pytest.approx(mined["eval_ndcg@10"], abs=1e-4)
    assert base["eval_ndcg@10"] < mined["eval_ndcg@10"] < last["eval_ndcg@10"]
