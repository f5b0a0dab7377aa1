"""Real files, from the folder in LAUNCHER_REAL_DATA, with SmolLM2's tokenizer."""

import json

import pytest
from transformers import AutoTokenizer

from tests import tiny
from tests.data import reference
from tests.training import runs

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = [
    "chat/alpaca.json",
    "chat/openai_messages.jsonl",
    "chat/openai_tool_calls.jsonl",
    "chat/openai_tool_calls_long.jsonl",
    "chat/sharegpt.json",
    "chat/sharegpt_tool_calls.json",
    "dolly/dolly.jsonl",
    *(f"fedit/local_training_{client}.json" for client in range(4)),
    "gsm8k/test.jsonl",
    "gsm8k/train.jsonl",
]


@pytest.fixture(params=FILES)
def path(request, real_data):
    return real_data / request.param


@pytest.mark.parametrize("style", reference.STYLES)
def test_ids_and_masks_equal_those_of_transformers(bench, path, style):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    bench.use(tokenizer if style == "smollm2" else reference.dress(tokenizer, style))
    text = path.read_text()
    rows = json.loads(text if path.suffix == ".json" else f"[{text.strip().replace(chr(10), ',')}]")
    assert bench.check(str(path)) == []
    train = bench.prepare(str(path), max_length=8192).train
    reference.assert_matches(train, tokenizer, style, rows)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tokenizer, folder = AutoTokenizer.from_pretrained(MODEL), tmp_path_factory.mktemp("base")
    tiny.model(folder, vocab_size=len(tokenizer), max_position_embeddings=8192)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.ranks
def test_the_file_trains_as_it_is(tmp_path, base, path):
    data = {"train": str(path), "eval": None, "max_length": 8192}
    run = runs.new_run(
        tmp_path, base, data=data, train={"steps": 1, "batch_size": 2, "warmup_steps": 0}
    )
    assert runs.train(run)
    (step,) = runs.metrics(run)
    assert step["loss"] > 0
    assert step["grad_norm"] > 0
