from functools import cache

import pytest
from peft import LoraConfig

from launcher.merging import tensors
from tests.merging import cases


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    return cache(lambda name: cases.make_base(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def lora(bases, tmp_path_factory):
    """A plain adapter for the base `llama`."""
    folder = tmp_path_factory.mktemp("lora") / "adapter"
    config = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    cases.make_adapter(bases("llama"), folder, config)
    return folder


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Tiny tensors would fit into one block of rows, and hide every mistake at the borders."""
    monkeypatch.setattr(tensors, "BLOCK", 800)
