"""torch still does what launcher/compat/torch.py relies on."""

import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from launcher.compat.torch import (
    file_offset,
    has_grouped_mm,
    has_hooks,
    hide_from_ddp,
    load_without_values,
    multiply_all,
    set_default_timeout,
    varlen_attention,
)
from tests.ranks import on_ranks


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_every_kind_of_hook_is_seen(kind):
    module = nn.Identity()
    with getattr(module, f"register_{kind}_hook")(print):
        assert has_hooks(module)
    assert not has_hooks(module)


def test_tensors_are_multiplied_in_place():
    tensors = [torch.ones(2), torch.full((1,), 3.0)]
    multiply_all(tensors, 0.5)
    assert [one.tolist() for one in tensors] == [[0.5, 0.5], [1.5]]


def values_after_wrapping(world):
    module = nn.Linear(1, 1)
    for parameter in module.parameters():
        nn.init.constant_(parameter, world.rank)
    hide_from_ddp(module, ["weight"])
    DistributedDataParallel(module)
    return module.weight.item(), module.bias.item()


@pytest.mark.ranks
def test_ddp_does_not_broadcast_what_is_hidden():
    assert on_ranks(2, values_after_wrapping) == [(0, 0), (1, 0)]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_new_groups_get_the_default_timeout(backend, monkeypatch):
    for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
        monkeypatch.setattr(distributed_c10d, name, getattr(distributed_c10d, name))
    set_default_timeout(timedelta(seconds=123))
    assert distributed_c10d._get_default_timeout(backend) == timedelta(seconds=123)


def test_a_tensors_values_lie_at_its_offset(tmp_path):
    values, path = torch.arange(20, dtype=torch.int16), tmp_path / "weights.bin"
    torch.save({"other": torch.ones(3), "view": values[5:]}, path)
    start = file_offset(load_without_values(path)["view"])
    assert path.read_bytes()[start : start + 30] == values[5:].numpy().tobytes()


def test_the_fast_paths_are_found_in_the_releases_that_have_them():
    assert has_grouped_mm() == (torch.__version__ >= (2, 10))
    assert (varlen_attention() is not None) == (torch.__version__ >= (2, 11))


@pytest.mark.parametrize(
    ("of_release", "expected"),
    [
        (None, None),
        (lambda query, key, is_causal=False: 1, None),
        (lambda query, key, *, scale, window_size: scale, 0.5),
        (lambda query, key, *, scale, window_size, enable_gqa: (scale, enable_gqa), (0.5, True)),
    ],
    ids=["2.9", "2.10", "2.11", "2.12"],
)
def test_varlen_attention_gets_only_the_keywords_of_its_release(of_release, expected, monkeypatch):
    module = of_release and SimpleNamespace(varlen_attn=of_release)
    monkeypatch.setitem(sys.modules, "torch.nn.attention.varlen", module)
    attend = varlen_attention.__wrapped__()
    query, key = torch.empty(1, 4), torch.empty(1, 2)
    assert (attend and attend(query, key, scale=0.5, window_size=(-1, 0))) == expected
