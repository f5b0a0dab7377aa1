"""torch still does what launcher/compat/torch.py relies on."""

from datetime import timedelta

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
    let_vary,
    load_without_values,
    multiply_all,
    set_default_timeout,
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


def test_sizes_that_may_vary_share_a_graph():
    graphs = []
    double = torch.compile(
        lambda x: 2 * x, backend=lambda g, _: graphs.append(g) or g, dynamic=False
    )
    for rows in (3, 5):
        let_vary(values := torch.ones(rows), 0)
        double(values)
    assert len(graphs) == 1
