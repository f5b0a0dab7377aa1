"""Held-out queries search `data.corpus`."""

import json
import math

import pytest
import torch

from launcher.checks.plan import check
from launcher.config.loading import load
from launcher.data import rows, sources
from launcher.errors import InputError
from launcher.runs import identity, queries
from launcher.tasks import embedding
from tests import tiny
from tests.search.cases import (
    HELD_OUT,
    PAIRS,
    TEXTS,
    corpus,
    evaluated,
    sentence_model,
    similarities,
)
from tests.tasks import cases
from tests.training import runs

pytestmark = pytest.mark.ranks

TRAIN = {"steps": 3, "learning_rate": 5e-3}


def trained(folder, file, rows=(PAIRS, HELD_OUT), ranks=1, engine="ddp", **options):
    run = cases.new_run(
        folder, "embedding", rows=rows, train=TRAIN, data={"corpus": file}, **options
    )
    assert runs.train(run, engine, ranks)
    return run, runs.metrics(run)[-1]


@pytest.mark.parametrize(("ranks", "engine"), [(1, "ddp"), (2, "fsdp")])
def test_scores_are_those_of_sentence_transformers(tmp_path, monkeypatch, ranks, engine):
    monkeypatch.setattr(embedding, "CORPUS_AT_ONCE", 16)
    # It has copies, and lacks a positive.
    texts = [text for text in TEXTS + TEXTS[:9] if text != HELD_OUT[0]["pos"][0]]
    task = {"query_instruction": "q: ", "passage_instruction": "p: "}
    run, line = trained(tmp_path, corpus(tmp_path, texts), ranks=ranks, engine=engine, task=task)
    model = sentence_model(run.adapter)
    expected = evaluated(model, HELD_OUT, TEXTS)
    assert {name: line[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    scores = similarities(model, [row["query"] for row in HELD_OUT], TEXTS) / 0.02
    first, second = torch.tensor([list(map(TEXTS.index, row["pos"])) for row in HELD_OUT]).T
    scores[torch.arange(len(HELD_OUT)), second] = -math.inf
    loss = torch.nn.functional.cross_entropy(scores, first)
    assert line["eval_loss"] == pytest.approx(loss.item(), abs=1e-4)

    changes = queries.read(run).by_step[3]
    gain = sum(one.after - one.before for one in changes) / len(HELD_OUT)
    assert gain == pytest.approx(line["eval_ndcg@10"] - runs.metrics(run)[0]["eval_ndcg@10"])
    [row] = (row for row in HELD_OUT if row["query"] == changes[0].query)
    assert changes[0].after == pytest.approx(evaluated(model, [row], TEXTS)["eval_ndcg@10"])


def beir(folder, **files):
    titled = [{"_id": f"d{n}", "title": "T", "text": text} for n, text in enumerate(TEXTS)]
    asked = [{"_id": n, "text": row["query"]} for n, row in enumerate(PAIRS + HELD_OUT)]
    (folder / "qrels").mkdir(parents=True)
    tiny.write_jsonl(folder / "corpus.jsonl", titled)
    tiny.write_jsonl(folder / "queries.jsonl", asked)
    for split, own, first in (("train", PAIRS, 0), ("test", HELD_OUT, len(PAIRS))):
        lines = [
            f"{number}\td{TEXTS.index(text)}\t1"
            for number, row in enumerate(own, first)
            for text in row["pos"]
        ]
        text = "\r\n".join(["query-id\tcorpus-id\tscore", *lines, files.get(split, "")])
        (folder / "qrels" / f"{split}.tsv").write_text(text, encoding="utf-8-sig")
    return folder


def config_of(folder, base, *overrides, **data):
    settings = {"output": "run", "model": {"name": str(base)}, "task": {"type": "embedding"}}
    (folder / "run.yaml").write_text(json.dumps(settings | {"data": {"cache": "cache"} | data}))
    return load(folder / "run.yaml", overrides).config


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return cases.base(tmp_path_factory.mktemp("bert"), "bert")


def test_a_beir_folder_is_rows_held_out_rows_and_a_corpus(tmp_path, bert):
    config = config_of(tmp_path, bert, train=str(beir(tmp_path / "beir", train="0\td3\t0")))
    report = check(config)
    assert (report.data.examples, report.data.eval_examples) == (len(PAIRS), len(HELD_OUT))
    assert (
        f"Held-out queries search a corpus of {len(TEXTS)} different passages." in report.data.notes
    )
    first = next(rows.records(report.plan.data.files[0])).value
    expected = {"pos": [f"T {PAIRS[0]['pos'][0]}"], "neg": [f"T {TEXTS[3]}"]}
    assert first == PAIRS[0] | expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0\tnone\t1", r'train.tsv:11: corpus.jsonl has no id "none"'),
        ("99\td1\t1", r'train.tsv:11: queries.jsonl has no id "99"'),
        ("0\td1\tyes", r'train.tsv:11: "score" must be a number'),
    ],
)
def test_a_bad_judgment_is_named(tmp_path, bert, line, message):
    with pytest.raises(InputError, match=message):
        sources.locate(config_of(tmp_path, bert, train=str(beir(tmp_path / "beir", train=line))))


def test_a_table_with_titles_is_no_rival_to_the_rows_own_passages(tmp_path, bert):
    lines = ["Title;Body", *(f"T;{text} " for text in TEXTS), "", ";"]
    (tmp_path / "corpus.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    _, line = trained(tmp_path, str(tmp_path / "corpus.csv"), given=bert)
    assert line["eval_pool_size"] == len(TEXTS)


@pytest.mark.parametrize(
    ("overrides", "passages", "message"),
    [
        ("task.type=sft", None, "data.corpus: is for embedding and reranker"),
        ("task.type=reranker", None, "Set task.mine.model"),
        ("data.eval_size=null", None, "nothing would search it"),
        ("evaluate.corpus=x", None, 'Did you mean "corpus" under `data:`'),
        ("", '{"words": "a"}', r'corpus.jsonl:1: a corpus needs a "text"'),
        ("", '{"text": "a"}\n{"text": ["b"]}', r'corpus.jsonl:2: "text" must be text'),
        ("", '{"text": " "}', "has no passage"),
    ],
)
def test_a_mistake_is_named_before_the_queue(tmp_path, bert, overrides, passages, message):
    data = {"train": str(tiny.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)), "eval_size": 2}
    file = corpus(tmp_path)
    if passages:
        (tmp_path / "corpus.jsonl").write_text(passages)
    with pytest.raises(InputError, match=message):
        check(config_of(tmp_path, bert, *overrides.split(), corpus=file, **data))


def test_another_corpus_is_other_data(tmp_path, bert):
    from launcher.retrain import inputs

    data = {"train": str(tiny.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)), "eval_size": 2}
    found = []
    for texts in (TEXTS, TEXTS[1:]):
        config = config_of(tmp_path, bert, "evaluate=true", corpus=corpus(tmp_path, texts), **data)
        found.append((check(config).plan, inputs.find(config).inputs.data))
    [change] = identity.changed_content(found[0][0], found[1][0])
    assert change.startswith("data.corpus: the content of")
    assert found[0][1] != found[1][1]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_xquad_scores_are_those_of_sentence_transformers(tmp_path, real_data, ranks):
    train, test, passages = (
        list(map(json.loads, (real_data / f"retrieval/xquad_{name}.jsonl").open()))
        for name in ("train", "test", "corpus")
    )
    file, name = (
        real_data / "retrieval/xquad_corpus.jsonl",
        "sentence-transformers/all-MiniLM-L6-v2",
    )
    sections = {"given": name, "task": {"group_size": 2}, "engine": {"token_budget": 1024}}
    run = cases.new_run(
        tmp_path, "embedding", rows=(train[:12], test), data={"corpus": str(file)}, **sections
    )
    assert runs.train(run, ranks=ranks)
    lines = [line for line in runs.metrics(run) if "eval_loss" in line]
    for folder, line in ((name, lines[0]), (run.adapter, lines[-1])):
        expected = evaluated(sentence_model(folder), test, [one["text"] for one in passages])
        print(expected, max(abs(line[key] - expected[key]) for key in expected))
        assert {key: line[key] for key in expected} == pytest.approx(expected, abs=1e-4)
