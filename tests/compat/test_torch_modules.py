import torch
from torch import nn

from launcher.compat.torch_modules import bare_copy


def test_a_bare_copy_has_other_tensors_and_only_its_classes_behaviour():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
    inputs = torch.randn(3, 2)
    expected = model(inputs)
    model[0].forward = lambda x: 0 * x
    model[1].register_forward_hook(lambda *_: 1 / 0)
    bare = bare_copy(model, torch.clone)
    assert bare(inputs).equal(expected)
    assert (model[1].num_batches_tracked, bare[1].num_batches_tracked) == (1, 2)
