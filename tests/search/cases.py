"""Pairs and a corpus, and searches by sentence-transformers."""

import random

import torch

from launcher.mining import miner, stage
from launcher.runs.folder import RunFolder
from tests import tiny
from tests.tasks import cases

PAIRS, HELD_OUT = (
    [{"query": row["query"], "pos": row["pos"]} for row in rows]
    for rows in (cases.queries(9), cases.queries(6, seed=1, positives=2))
)
OTHERS = [text for row in cases.queries(30, seed=2) for text in row["neg"]]
TEXTS = [*OTHERS, *(text for row in PAIRS + HELD_OUT for text in row["pos"])]
random.Random(0).shuffle(TEXTS)


def corpus(folder, texts=TEXTS):
    folder.mkdir(exist_ok=True)
    rows = [{"id": f"d{number}", "text": text} for number, text in enumerate(texts)]
    return str(tiny.write_jsonl(folder / "corpus.jsonl", rows))


def sentence_model(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


def similarities(model, queries, texts):
    return model.similarity(model.encode_query(queries), model.encode_document(texts))


def evaluated(model, rows, texts):
    """What `InformationRetrievalEvaluator` says, by our names."""
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    ids, relevant = {text: str(n) for n, text in enumerate(dict.fromkeys(texts))}, {}
    for row in rows:
        relevant.setdefault(row["query"], set()).update(ids[text] for text in row["pos"])
    cuts = {"precision_recall_at_k": [1, 10, 100], "mrr_at_k": [len(ids)]}
    passages = {number: text for text, number in ids.items()}
    found = InformationRetrievalEvaluator({q: q for q in relevant}, passages, relevant, **cuts)(
        model
    )
    names = ["recall@1", "recall@10", "recall@100", "ndcg@10", f"mrr@{len(ids)}"]
    figures = {name.removesuffix(f"@{len(ids)}"): found[f"cosine_{name}"] for name in names}
    return {f"eval_{name}": value for name, value in (figures | {"pool_size": len(ids)}).items()}


def mined(run: RunFolder):
    """The mine stage, without a process of its own."""
    miner.mine(run, torch.device("cpu"))
    stage.mine(run)
    return run
