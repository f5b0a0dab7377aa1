"""Imported once by each server from which tests/ranks.py forks its ranks."""

import gc
import importlib
import os

from tests import simulated

os.environ["OMP_NUM_THREADS"] = "1"
if not simulated.is_installed():
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
for module in [
    "launcher.stages.worker",
    "launcher.engines.ddp",
    "launcher.engines.fsdp",
    "launcher.engines.zero",
    "transformers.models.llama.modeling_llama",
    "launcher.checks.plan",
    "launcher.merging.stage",
    "matplotlib.figure",
    "tests.ranks",
    "tests.training.runs",
]:
    importlib.import_module(module)
# PEFT imports much more when it makes its first adapter.
torch, peft = importlib.import_module("torch"), importlib.import_module("peft")
peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(1, 1)), peft.LoraConfig(target_modules="0"))
gc.freeze()
