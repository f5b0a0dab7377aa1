"""However examples share a row, each gets the attention that it would get alone."""

import numpy as np
import pytest
import torch

from launcher.models import attention
from launcher.models.packing import Packing

CPU = torch.device("cpu")


def branching(seed, count=6, longest=9):
    """Of two kinds of token, so that some are equal, and some begin with the whole of another."""
    draw = np.random.RandomState(seed)
    return [draw.randint(2, size=draw.randint(1, longest)) for _ in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_each_prefix_is_in_the_row_once(seed):
    examples = branching(seed)
    packing, kept, places = Packing.sharing(examples, CPU)
    prefixes = [tuple(ids[: end + 1]) for ids in examples for end in range(len(ids))]
    row = [prefixes[token] for token in kept]
    assert sorted(row) == sorted(set(prefixes))
    assert [row[place] for place in places] == prefixes
    assert sum(packing.lengths) == len(row)


def by_definition(query, key, value, window):
    key, value = (one.repeat_interleave(2, dim=1) for one in (key, value))
    distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
    seen = (distance >= 0) & (distance < (window or len(query)))
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), value)


def assert_attends_as_if_alone(examples, window, device=CPU, dtype=torch.float32, **tolerance):
    packing, kept, places = Packing.sharing(examples, device)
    torch.manual_seed(0)
    inputs = [torch.randn(len(kept), heads, 8).to(dtype).float() for heads in (4, 2, 2)]
    inputs = [one.requires_grad_() for one in inputs]
    as_in_a_model = (one.to(device, dtype).transpose(0, 1)[None] for one in inputs)
    found, _ = attention.packed_attention(
        None, *as_in_a_model, None, sliding_window=window, packing=packing
    )
    found = found[0].to(CPU, torch.float32)[places]
    alone = (one[places].split([len(ids) for ids in examples]) for one in inputs)
    expected = torch.cat([by_definition(*parts, window) for parts in zip(*alone, strict=True)])
    gradient = torch.randn_like(expected)
    torch.testing.assert_close(
        *([one, *torch.autograd.grad(one, inputs, gradient)] for one in (found, expected)),
        **tolerance,
    )


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("seed", range(5))
def test_examples_with_shared_prefixes_attend_as_if_alone(seed, window):
    assert_attends_as_if_alone(branching(seed), window)


def test_so_do_long_ones():
    assert_attends_as_if_alone([np.arange(600), np.arange(600).clip(max=20)], None)


def test_a_torch_without_the_kernel_gives_the_same_and_says_so(monkeypatch):
    monkeypatch.setattr(attention, "has_flash_attention", lambda _: True)
    monkeypatch.setattr(attention, "varlen_attention", lambda: None)
    step = 8 * torch.finfo(torch.bfloat16).eps
    assert_attends_as_if_alone(branching(0), 3, dtype=torch.bfloat16, atol=step, rtol=step)
    assert "2.11 or newer" in attention.attention_warnings(CPU, torch.bfloat16)[0]
    assert not attention.attention_warnings(CPU, torch.float32)
    monkeypatch.setattr(attention, "varlen_attention", lambda: print)
    assert not attention.attention_warnings(CPU, torch.bfloat16)


@pytest.mark.gpu
def test_a_token_that_many_share_gets_its_whole_gradient_in_half_precision():
    """Added up in bfloat16, as CUDA's `index_add` does, 512 halves would stop at 128."""
    device = torch.device("cuda")
    packing, kept, _ = Packing.sharing([np.array([0, n]) for n in range(513)], device)
    zeros = torch.zeros(1, 1, len(kept), 8, dtype=torch.bfloat16, device=device)
    value = zeros.clone().requires_grad_()
    attention.packed_attention(None, zeros, zeros, value, None, packing=packing)[0].sum().backward()
    assert value.grad[0, 0, 0, 0].item() == pytest.approx(1 + 513 / 2, rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("window", [None, 3])
def test_so_they_do_in_the_variable_length_kernel(window, dtype):
    step = 8 * torch.finfo(dtype).eps
    assert_attends_as_if_alone(
        branching(0, longest=300), window, torch.device("cuda"), dtype, atol=step, rtol=step
    )
