import pytest
import torch

from launcher.compat import torch_dispatch
from launcher.compat.torch import has_grouped_mm


def test_the_backward_pass_is_intercepted_too_and_operations_are_told_apart():
    seen, weight = [], torch.ones(3, requires_grad=True)

    def run(operation, *args, **kwargs):
        seen.append(operation)
        return operation(*args, **kwargs)

    with torch_dispatch.intercepting(run):
        weight.view(1, 3).tanh().sum().backward()
    aten = torch.ops.aten
    assert {aten.tanh.default, aten.tanh_backward.default} <= set(seen)
    views = aten.view.default, aten._unsafe_view.default, aten.t_.default
    assert all(map(torch_dispatch.only_makes_a_view, views))
    assert not torch_dispatch.only_makes_a_view(aten.add_.Tensor)
    assert torch_dispatch.writes_to_an_argument(aten.mm.out)
    assert not torch_dispatch.writes_to_an_argument(aten.mm.default)


@pytest.mark.skipif(not has_grouped_mm(), reason="left out: this torch has no grouped_mm")
def test_a_grouped_product_is_recognized():
    seen = []
    operands = torch.ones(4, 8), torch.ones(2, 8, 8)
    offsets = torch.tensor([1, 4], dtype=torch.int32)
    with torch_dispatch.intercepting(lambda one, *a, **k: seen.append(one) or one(*a, **k)):
        torch.nn.functional.grouped_mm(*operands, offs=offsets)
    assert sum(map(torch_dispatch.is_grouped_product, seen)) == 1
