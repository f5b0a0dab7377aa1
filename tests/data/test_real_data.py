"""Real files, from the folder in LAUNCHER_REAL_DATA, with SmolLM2's tokenizer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

from tests import tiny
from tests.data import reference

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = os.environ.get("LAUNCHER_REAL_DATA")
KINDS = ("chat", "gsm8k", "dolly", "fedit")
FILES = (
    [path for kind in KINDS for path in sorted(Path(ROOT, kind).glob("*.json*"))] if ROOT else []
)
each_file = pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)


@pytest.mark.parametrize("style", reference.STYLES)
@each_file
def test_ids_and_masks_equal_those_of_transformers(bench, path, style):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    bench.use(tokenizer if style == "smollm2" else reference.dress(tokenizer, style))
    text = path.read_text()
    rows = json.loads(text if path.suffix == ".json" else f"[{text.strip().replace(chr(10), ',')}]")
    assert bench.check(str(path)) == []
    train = bench.prepare(str(path), max_length=8192).train
    reference.assert_matches(train, tokenizer, style, rows)


@each_file
def test_the_file_trains_as_it_is(tmp_path, path):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = tiny.model(tmp_path / "model", vocab_size=len(tokenizer), max_position_embeddings=8192)
    tokenizer.save_pretrained(model)
    config = {
        "output": "run",
        "model": {"name": str(model)},
        "data": {"train": str(path), "max_length": 8192, "cache": "cache"},
        "train": {"steps": 1, "batch_size": 2},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "launcher", "submit", tmp_path / "run.yaml"]
    subprocess.run(command, check=True, timeout=300)
    (step,) = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert step["loss"] > 0
    assert step["grad_norm"] > 0
