"""Rows for the tasks, and small runs of each."""

import random

from tests import tiny
from tests.training import runs

_WORDS = ["red", "fox", "queue", "node", "seven", "rain", "glass", "over", "a", "moon", "tin"]


def _text(draw, most):
    return " ".join(draw.choices(_WORDS, k=draw.randrange(2, most))) + f" {draw.randrange(1000)}"


def queries(count, seed=0, negatives=2, positives=1):
    draw = random.Random(seed)
    return [
        {
            "query": _text(draw, 4),
            "pos": [_text(draw, 9) for _ in range(positives)],
            "neg": [_text(draw, 9) for _ in range(negatives)],
            "pos_scores": [draw.uniform(0, 4) for _ in range(positives)],
            "neg_scores": [draw.uniform(-2, 2) for _ in range(negatives)],
        }
        for _ in range(count)
    ]


def preferences(count, seed=0):
    draw = random.Random(seed)
    return [
        {"prompt": _text(draw, 5), "chosen": _text(draw, 6), "rejected": _text(draw, 8)}
        for _ in range(count)
    ]


KINDS = {
    "embedding": ("bert", {"type": "embedding", "group_size": 3}),
    "embedding-decoder": ("llama", {"type": "embedding", "group_size": 3}),
    "classifier": ("bert", {"type": "reranker", "group_size": 3}),
    "reranker": ("llama", {"type": "reranker", "group_size": 3, "question": "Relevant?"}),
    "dpo": ("llama", {"type": "dpo"}),
}
ENCODERS = ("bert", "roberta", "mpnet", "distilbert")


def base(folder, architecture):
    if architecture in ENCODERS:
        return tiny.encoder(folder, architecture)
    unpackable = {"layer_types": ["conv", "full_attention"]} if architecture == "lfm2" else {}
    return tiny.model(folder, architecture, **unpackable)


def rows_of(kind, **options):
    """Seven rows in steps of six leave one for the second step, and a rank idle."""
    make = preferences if kind == "dpo" else queries
    return make(7, **options), make(5, seed=1, **options)


def new_run(folder, kind, given=None, rows=None, task=None, train=None, **sections):
    architecture, settings = KINDS[kind]
    given = given or base(folder / "base", architecture)
    train = {"steps": 4, "warmup_steps": 0, "learning_rate": 5e-4} | (train or {})
    rows = rows or rows_of(kind)
    return runs.new_run(folder, given, *rows, task=settings | (task or {}), train=train, **sections)
