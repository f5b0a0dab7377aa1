"""A sentence-transformers base is trained, and saved, as that library uses it."""

import json

import pytest
import torch

from launcher.data.cache import Prepared
from launcher.errors import InputError
from launcher.merging.stage import merge_run
from tests import tiny
from tests.tasks import cases
from tests.training import runs

slow = pytest.mark.slow

ROWS = [
    {"query": f"Which NODE is number {n} of the Queue?", "pos": [f"The {n}th NODE, " + "Tin " * 12]}
    for n in range(6)
]
TEXTS = [ROWS[0]["query"], ROWS[0]["pos"][0]]
PROMPTS = {"query": "Q: ", "document": "D: ", "topic": "Topic: "}

# What is changed in sentence_bert_config.json, and in config_sentence_transformers.json.
BASES = {
    "length from the tokenizer": ({}, {}),
    "everything": (
        {"do_lower_case": True, "query_length": 12, "document_length": 40},
        {"prompts": PROMPTS, "default_prompt_name": "topic", "truncate_dim": 16},
    ),
    "older length": ({"max_seq_length": 20}, {}),
    "length on loading": ({"max_seq_length": 20, "tokenizer_args": {"model_max_length": 24}}, {}),
    "length on calling": (
        {"query_length": 9, "processing_kwargs": {"text": {"max_length": 18}}},
        {},
    ),
}


def change(file, settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def opened(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


def sentence_base(folder, transformer, model, architecture="bert"):
    """Saved by the installed library, with a length of 32."""
    made = opened(cases.base(folder / "plain", architecture))
    made.max_seq_length = 32
    made.save(str(folder / "base"), create_model_card=False)
    change(folder / "base" / "sentence_bert_config.json", transformer)
    change(folder / "base" / "config_sentence_transformers.json", model)
    return folder / "base"


def new_run(folder, base, kind="embedding", rows=ROWS, rate=1e-7, **sections):
    train = {"steps": 1, "learning_rate": rate}
    return cases.new_run(folder, kind, base, (rows, rows), train=train, **sections)


def saved_lengths(run):
    file = Prepared(run.plan().data.cache).tokenizer_folder / "sentence_bert_config.json"
    return {key: n for key, n in json.loads(file.read_text()).items() if key.endswith("length")}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "everything" else slow) for name in BASES]
)
def test_a_bi_encoder_keeps_every_setting_of_its_base(name, tmp_path):
    base = sentence_base(tmp_path, *BASES[name])
    run, before = new_run(tmp_path, base), opened(base)
    parts = Prepared(run.plan().data.cache).train.parts(0)
    for part, text, side in zip(parts, TEXTS, ["query", "document"], strict=True):
        expected = before.preprocess([text], prompt=before.prompts[side], task=side)
        assert part.ids.tolist() == expected["input_ids"][0].tolist()

    assert runs.train(run)
    queries = before.encode_query([row["query"] for row in ROWS])
    scores = before.similarity(queries, before.encode_document([row["pos"][0] for row in ROWS]))
    loss = torch.nn.functional.cross_entropy(scores / 0.02, torch.arange(len(ROWS)))
    assert runs.column(run, "loss") == pytest.approx([loss.item()], abs=1e-4)

    merge_run(run)
    for after in map(opened, (run.merged, run.adapter)):
        assert (after.prompts, after.similarity_fn_name) == (before.prompts, "cosine")
        for way in ("encode", "encode_query", "encode_document"):
            old, new = (getattr(model, way)(TEXTS) for model in (before, after))
            torch.testing.assert_close(new, old, atol=1e-4, rtol=0)


def test_the_length_is_the_bases_until_the_config_sets_one(tmp_path):
    base = sentence_base(tmp_path, {}, {})
    assert saved_lengths(new_run(tmp_path / "a", base)) == {"max_seq_length": 32}
    lower = new_run(tmp_path / "b", base, data={"max_length": 24})
    assert saved_lengths(lower) == {"max_seq_length": 24}
    longer = new_run(tmp_path / "c", base, task={"passage_max_length": 64})
    assert saved_lengths(longer) == {"max_seq_length": 64, "query_length": 32}
    change(base / "config.json", {"max_position_embeddings": 8192})
    change(base / "tokenizer_config.json", {"model_max_length": 4096})
    assert saved_lengths(new_run(tmp_path / "d", base)) == {"max_seq_length": 4096}


def test_a_bi_encoder_starts_as_its_initial_adapter_ended(tmp_path):
    base = tiny.encoder(tmp_path / "base")
    task = {"pooling": "cls", "query_instruction": "<q>", "query_max_length": 30}
    first = new_run(tmp_path / "a", base, rate=5e-3, task=task, model={"new_tokens": ["<q>"]})
    assert runs.train(first)
    second = new_run(tmp_path / "b", base, adapter={"init_from": str(first.adapter)})
    assert runs.train(second)
    assert runs.metrics(second)[0] == pytest.approx(runs.metrics(first)[-1] | {"step": 0}, abs=1e-4)


@pytest.mark.parametrize(
    ("transformer", "message"),
    [
        ({"modality_config": {"message": {}}}, "puts each text into its chat template"),
        ({"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        ({"query_length": "long"}, r"sentence_bert_config.json: query_length"),
    ],
)
def test_a_setting_that_cannot_be_kept_is_refused(transformer, message, tmp_path):
    with pytest.raises(InputError, match=f"^model.name: .*{message}"):
        new_run(tmp_path, sentence_base(tmp_path, transformer, {}))


def test_a_cross_encoder_is_given_the_tokens_that_its_library_gives_it(tmp_path):
    from sentence_transformers import CrossEncoder

    settings = {"max_length": 40, "prompts": {"ask": "Ask: "}, "default_prompt_name": "ask"}
    base = tmp_path / "base"
    CrossEncoder(str(tiny.encoder(tmp_path / "plain")), **settings).save(str(base))
    change(base / "sentence_bert_config.json", {"do_lower_case": True})
    run = new_run(tmp_path, base, "classifier", [row | {"neg": ["No"]} for row in ROWS])
    expected = CrossEncoder(str(base)).preprocess([TEXTS], prompt="Ask: ")["input_ids"][0]
    assert Prepared(run.plan().data.cache).train.parts(0)[0].ids.tolist() == expected.tolist()
