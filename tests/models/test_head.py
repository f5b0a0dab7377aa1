import pytest
import torch
from torch import nn
from torch.nn import functional

from launcher.models.head import Head
from launcher.sizing import chunks


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(("scale", "cap"), [(1, None), (0.25, None), (3, 2.0)])
def test_chunked_losses_and_gradients_are_those_of_whole_logits(scale, cap, trained, monkeypatch):
    monkeypatch.setattr(chunks, "LOGITS", 0)
    monkeypatch.setattr(chunks, "LEAST_ROWS", 4)
    torch.manual_seed(0)
    layer = nn.Linear(8, 50).requires_grad_(trained)
    hidden, labels = torch.randn(11, 8, requires_grad=True), torch.randint(50, (11,))
    weights, inputs = torch.rand(11), [hidden, *layer.parameters()] if trained else [hidden]
    logits = layer(hidden) * scale
    logits = logits if cap is None else cap * torch.tanh(logits / cap)
    expected = functional.cross_entropy(logits, labels, reduction="none")

    # Another rank has so many labels that some chunks are empty here.
    losses = Head(layer, 50, scale, cap).losses(hidden, labels, most_labels=60)
    torch.testing.assert_close(losses, expected)
    ours, theirs = (torch.autograd.grad(one @ weights, inputs) for one in (losses, expected))
    torch.testing.assert_close(ours, theirs)
