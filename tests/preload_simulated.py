"""Imported once by the server from which tests/ranks.py forks ranks with a simulated GPU."""

import importlib
import os

from tests import simulated

os.environ.pop("CUDA_VISIBLE_DEVICES", None)
os.environ["DS_ACCELERATOR"] = "cuda"
simulated.install()
importlib.import_module("tests.preload")
