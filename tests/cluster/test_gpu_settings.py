"""What is set, or said, for a GPU before torch is imported."""

import os

import pytest

from launcher.cluster import allocator, environment
from launcher.cluster.bfloat16 import bfloat16_warnings
from launcher.config.schema import Config

OLD, NEW = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"


@pytest.mark.parametrize(
    ("build", "own", "expected"),
    [
        ({"cuda": "12.8"}, {}, {OLD: "expandable_segments:True"}),
        ({"cuda": "12.8"}, {OLD: ""}, {OLD: ""}),
        ({"cuda": "12.8"}, {NEW: "backend:cudaMallocAsync"}, {NEW: "backend:cudaMallocAsync"}),
        ({"hip": "6.4"}, {}, {}),
    ],
)
def test_cuda_gets_expandable_segments_unless_the_user_has_chosen(
    build, own, expected, monkeypatch
):
    monkeypatch.setattr(allocator, "torch_build", lambda: build)
    with environment.replaced(own):
        allocator.expand_gpu_segments()
        assert {name: os.environ[name] for name in (OLD, NEW) if name in os.environ} == expected


@pytest.mark.parametrize(
    ("gpu", "dtype", "warned"),
    [
        ("v100-32g", "bfloat16", True),
        ("tesla_t4", "bfloat16", True),
        ("v100", "auto", False),
        ("a100", "bfloat16", False),
        (None, "bfloat16", False),
    ],
)
def test_bfloat16_on_an_old_gpu_is_warned_of_before_the_queue(gpu, dtype, warned):
    config = Config(
        output="run",
        model={"name": "base", "dtype": dtype},
        data={"train": "rows.jsonl"},
        slurm={"gpus_per_node": 1, "gpu_type": gpu},
    )
    assert bool(bfloat16_warnings(config)) == warned
