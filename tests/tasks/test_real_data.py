"""Real models learn to retrieve, under ZeRO-3 on two nodes of the test cluster."""

import json
import math

import pytest
import torch

from launcher.artifacts import hub
from tests import tiny
from tests.driver import Run

pytestmark = [pytest.mark.slow, pytest.mark.slurm]


def trained(folder, cluster, real_data, model, every, **sections):
    """The run, its first and last evaluation, and the held-out rows: one of `every` in the file."""
    lines = (real_data / "retrieval" / "xquad_test.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines[::every]]
    data = {
        "train": str(real_data / "retrieval" / "xquad_train.jsonl"),
        "eval": str(tiny.write_jsonl(folder / "held_out.jsonl", rows)),
    }
    hub.pin(model)  # The cluster has no route to the hub.
    slurm = {"nodes": 2, "time": "30m"}
    engine = {"type": "zero3", "token_budget": 1024}
    run = Run(folder, model, cluster, data=data, slurm=slurm, engine=engine, **sections)
    run.finish(run.launch("submit", run.config, "--wait"), timeout=1800)
    before, after = (line for line in run.lines() if "eval_loss" in line)
    print(f"{len(rows)} held-out rows", before, after, sep="\n")
    assert after["eval_ndcg@10"] > before["eval_ndcg@10"]
    return run, after, rows


def test_a_bi_encoder_beats_its_base_and_loads_as_it_was_evaluated(cluster, real_data, tmp_path):
    from sentence_transformers import SentenceTransformer

    run, after, rows = trained(
        tmp_path,
        cluster,
        real_data,
        "distilbert/distilbert-base-uncased",
        every=3,
        task={"type": "embedding", "group_size": 1, "query_instruction": "query: "},
        adapter={"r": 16},
        train={"batch_size": 32, "steps": 8, "learning_rate": 1e-3},
        merge=True,
    )
    model = SentenceTransformer(str(run.path / "merged"), device="cpu")
    pool = sorted({text for row in rows for text in row["pos"] + row["neg"]})
    queries = model.encode_query([row["query"] for row in rows])
    scores = model.similarity(queries, model.encode_document(pool)).double()
    targets = torch.tensor([pool.index(row["pos"][0]) for row in rows])
    loss = torch.nn.functional.cross_entropy(scores / 0.02, targets).item()
    ranks = (scores >= scores.gather(1, targets[:, None])).sum(1).tolist()
    ndcg = sum(1 / math.log2(rank + 1) for rank in ranks if rank <= 10) / len(rows)
    print(f"sentence-transformers, over {len(pool)} passages: loss {loss}, nDCG@10 {ndcg}")
    assert loss == pytest.approx(after["eval_loss"], abs=1e-4)
    assert ndcg == pytest.approx(after["eval_ndcg@10"], abs=1e-9)


def test_a_language_model_reranks_better_than_its_base(cluster, real_data, tmp_path):
    trained(
        tmp_path,
        cluster,
        real_data,
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        every=5,
        task={
            "type": "reranker",
            "group_size": 3,
            "question": "Does B answer A?",
            "passage_max_length": 48,
        },
        adapter={"r": 16},
        train={"batch_size": 4, "steps": 12, "learning_rate": 1e-3, "warmup_steps": 2},
    )
