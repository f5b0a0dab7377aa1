"""torch still has the operators that launcher/compat/flash_attention.py calls."""

import pytest
import torch

from launcher.compat import torch_dispatch
from launcher.compat.flash_attention import VariableLength


@pytest.mark.parametrize("window", [None, 5])
def test_each_argument_reaches_the_operators_under_its_name(window):
    calls = []

    def noted(operation, *args, **kwargs):
        if "flash" in operation.name():
            names = [argument.name for argument in operation._schema.arguments]
            calls.append(dict(zip(names, args, strict=False)) | kwargs)
        return operation(*args, **kwargs)

    query, key, value = (torch.empty(n, 2, 8, device="meta").half() for n in (1, 9, 9))
    edges = tuple(torch.empty(2, dtype=torch.int32, device="meta") for _ in range(2))
    kernel = VariableLength(edges, (1, 9), scale=0.5, causal=True, window=window)
    with torch_dispatch.intercepting(noted):
        attended, logsumexp, state = kernel.forward(query, key, value)
        gradients = kernel.backward(query, query, key, value, attended, logsumexp, state)
    forward, backward = calls
    assert logsumexp.shape == (2, 1) and [len(one) for one in gradients] == [1, 9, 9]
    assert backward["out"] is attended and backward["logsumexp"] is logsumexp
    numbers = {"max_q": 2, "max_k": 9, "dropout_p": 0, "is_causal": True, "scale": 0.5}
    numbers |= {"window_size_left": window and 4, "window_size_right": window and 0}
    for call in (forward, backward):
        assert call["key"] is key and call["cum_seq_q"] is edges[0]
        assert {name: call.get(name) for name in numbers} == numbers
