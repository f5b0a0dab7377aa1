"""The simulated device refuses what CUDA refuses, and waits where CUDA waits.

Those without the marker `simulated` also run on a real GPU, which shows whether that is so.
"""

import copy
import inspect
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from tests.ranks import gpu_ranks, on_ranks
from tests.simulated.waits import host_waits

pytestmark = pytest.mark.gpu
aten = torch.ops.aten


def test_values_and_gradients_are_those_of_the_host():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 8), torch.nn.LayerNorm(8), torch.nn.GELU())
    moved, ids = copy.deepcopy(copy.deepcopy(model).cuda()), torch.tensor([[1, 4, 4], [0, 8, 2]])
    for one, given in (model, ids), (moved, ids.cuda()):
        functional.cross_entropy(one(given).mT, given % 8).backward()
    for ours, theirs in zip(moved.parameters(), model.parameters(), strict=True):
        assert ours.grad.is_cuda
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)


def test_autocast_is_that_of_cuda():
    """On a CPU, the norm and the softmax would stay in half precision."""
    for dtype in torch.bfloat16, torch.float16:
        square = torch.randn(4, 4, device="cuda", requires_grad=True)
        with torch.autocast("cuda", dtype):
            product = square @ square
            wide = functional.layer_norm(product, (4,)), product.softmax(-1)
        assert [one.dtype for one in (product, *wide)] == [dtype, torch.float32, torch.float32]
        sum(wide).square().sum().backward()
        assert square.grad.isfinite().all()


def test_planted_mixtures_of_devices_are_caught():
    here, there, ids = torch.ones(4, 4), torch.ones(4, 4, device="cuda"), torch.tensor([1])
    mistakes = [
        lambda: there + here,
        lambda: there @ here,
        lambda: torch.cat([there, here]),
        lambda: torch.where(here > 0, there, 0),
        lambda: functional.embedding(ids, there),
        lambda: here[ids.cuda()],
        lambda: here.add_(there),
        lambda: there.uniform_(generator=torch.Generator()),
        lambda: there.numpy(),
    ]
    for mistake in mistakes:
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake()
    assert (there * torch.tensor(2.0)).sum().item() == 32  # A host's scalar is a number.


@pytest.mark.simulated
def test_so_are_two_gpus_and_freed_storage():
    first, second = (torch.ones(4, device=f"cuda:{index}") for index in range(2))
    assert (second + second).device == second.device
    with pytest.raises(RuntimeError, match="same device"):
        first + second
    first.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        first.sum()


def test_each_wait_is_counted_on_its_line():
    values, pinned = torch.arange(4.0, device="cuda"), torch.ones(4).pin_memory()
    with host_waits() as waits:
        first = inspect.currentframe().f_lineno + 1
        values.sum().item()
        values.tolist()
        values[values > 1]
        torch.tensor([1], device="cuda")
        bool(values[0])
        pinned.to("cuda", non_blocking=True).mul(values).softmax(0)
        pinned.copy_(values, non_blocking=True)
    assert waits == {f"{__file__}:{first + line}": 1 for line in range(5)}


def test_a_wait_in_the_backward_pass_is_counted_and_can_be_an_error():
    values = torch.ones(4, device="cuda", requires_grad=True)
    values.register_hook(lambda gradient: gradient * gradient.sum().item())
    with host_waits() as waits:
        values.sum().backward()
    assert waits.total() == 1
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            values.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_generator_of_the_device_repeats_its_numbers():
    generator = torch.Generator("cuda")
    draws = [torch.rand(4, device="cuda", generator=generator.manual_seed(n)) for n in (1, 1, 2)]
    assert [torch.equal(draws[0], other) for other in draws[1:]] == [True, False]


@pytest.mark.simulated
def test_memory_is_counted_and_runs_out():
    from tests.simulated import cuda

    cuda.set_capacity(3 * 2**20)
    held = torch.empty(2**21, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match=r"allocate 2\.00 MiB.* 3\.00 MiB of which"):
        held.clone()
    del held
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 2**21)


def _collectives(world):
    total = torch.full((2, 2), world.rank + 1.0, device=world.device)
    dist.all_reduce(total)
    names = [None] * world.size
    dist.all_gather_object(names, str(world.device))
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises((RuntimeError, ValueError), match=r"contiguous|dense"):
        dist.all_reduce(total[:, 0])
    return total[0, 0].item(), names


@pytest.mark.ranks
def test_collectives_take_only_dense_tensors_of_the_device():
    ranks = gpu_ranks()
    expected = sum(range(ranks + 1)), [f"cuda:{rank}" for rank in range(ranks)]
    assert on_ranks(ranks, _collectives, gpus=True) == [expected] * ranks


QUERIES, KEYS = [0, 3, 4, 9], [0, 5, 6, 11]


def _inputs(width=16, dtype=torch.float16):
    torch.manual_seed(0)
    shapes = (QUERIES[-1], 4, width), (KEYS[-1], 2, width), (KEYS[-1], 2, width)
    return [torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True) for shape in shapes]


def _flash(query, key, value, edges=torch.int32, longest=5, causal=True, **options):
    both = [torch.tensor(one, dtype=edges, device="cuda") for one in (QUERIES, KEYS)]
    return aten._flash_attention_forward(
        query, key, value, *both, longest, longest, 0.0, causal, False, **options
    )[:2]


@pytest.mark.parametrize(("causal", "left"), [(True, -1), (True, 1), (False, -1)])
def test_flash_attention_equals_that_of_the_host(causal, left):
    inputs = _inputs()
    output, lse = _flash(*inputs, causal=causal, window_size_left=left, window_size_right=-1)
    query, key, value = exact = [one.detach().cpu().double().requires_grad_() for one in inputs]
    outputs, totals = [], []
    for (a, b), (c, d) in zip(pairwise(QUERIES), pairwise(KEYS), strict=True):
        q, k, v = (one.transpose(0, 1) for one in (query[a:b], key[c:d], value[c:d]))
        seen = torch.ones(d - c, d - c, dtype=torch.bool)
        seen = (seen.tril() if causal else seen).triu(-left if left >= 0 else -d)[a - b :]
        outputs.append(functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True))
        scores = q @ k.repeat_interleave(2, 0).mT / 4
        totals.append(scores.masked_fill(~seen, -torch.inf).logsumexp(-1))
    expected, arriving = torch.cat(outputs, 1).transpose(0, 1), torch.randn_like(output)
    found = [output, lse, *torch.autograd.grad(output, inputs, arriving)]
    gradients = torch.autograd.grad(expected, exact, arriving.cpu().double())
    torch.testing.assert_close(
        [one.cpu().double() for one in found],
        [expected, torch.cat(totals, 1), *gradients],
        atol=4 * torch.finfo(torch.float16).eps,
        rtol=4 * torch.finfo(torch.float16).eps,
    )


@pytest.mark.simulated
def test_flash_attention_keeps_to_the_limits_of_the_kernel():
    from tests.simulated import cuda

    query, key, value = _inputs()
    mistakes = {
        "fp16 and bf16": lambda: _flash(*_inputs(dtype=torch.float32)),
        "at most 256": lambda: _flash(*_inputs(width=264)),
        "multiple of 8": lambda: _flash(*_inputs(width=12)),
        "int32": lambda: _flash(query, key, value, edges=torch.int64),
        "max_seqlen": lambda: _flash(query, key, value, longest=4),
        "last dimension": lambda: _flash(query.mT.contiguous().mT, key, value),
        "must divide": lambda: _flash(query[:, :3], key, value),
        "same device": lambda: _flash(query, key.cpu(), value),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(RuntimeError, match=message):
            mistake()
    assert _flash(*_inputs(width=256))[0].isfinite().all()
    cuda.properties.major = 7
    with pytest.raises(RuntimeError, match="Ampere"):
        _flash(query, key, value)


def test_fake_tensors_go_forward_and_backward_at_any_size():
    before = torch.cuda.memory_allocated()
    with FakeTensorMode(), torch.autocast("cuda", torch.bfloat16):
        weight = torch.empty(2**20, 2**20, device="cuda", requires_grad=True)
        product = torch.empty(8, 2**20, device="cuda") @ weight
        product.sum().backward()
    assert product.dtype == torch.bfloat16
    assert weight.grad.is_cuda and weight.grad.shape == weight.shape
    assert torch.cuda.memory_allocated() == before
