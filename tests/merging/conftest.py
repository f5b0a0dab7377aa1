import shutil
import sys
from functools import cache

import pytest
from peft import LoraConfig
from transformers import dynamic_module_utils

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


@pytest.fixture
def own_code(bases, tmp_path, monkeypatch):
    """A base that runs only with its own Python code, and a file that this code creates."""
    (cache := tmp_path / "code").mkdir()
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(cache))
    monkeypatch.syspath_prepend(cache)
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("transformers asked"))
    base, witness = shutil.copytree(bases("llama"), tmp_path / "base"), tmp_path / "witness"
    (base / "own_config.py").write_text(
        "from transformers import LlamaConfig\n"
        f"open({str(witness)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig): model_type = 'own'\n"
    )
    (base / "own.py").write_text(
        "from transformers import LlamaForCausalLM\n"
        "from .own_config import OwnConfig\n"
        "class Own(LlamaForCausalLM): config_class = OwnConfig\n"
    )
    code = {"AutoConfig": "own_config.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    cases.edit(base / "config.json", model_type="own", architectures=["Own"], auto_map=code)
    yield base, witness
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Tiny tensors would fit into one block of rows, and hide every mistake at the borders."""
    monkeypatch.setattr(tensors, "BLOCK", 800)
