"""However examples share a row, each gets the attention that it would get alone."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex

from launcher.compat.flash_attention import VariableLength
from launcher.models.attention import flash, flex, packed_attention
from launcher.models.attention.blockwise import BLOCKWISE
from launcher.models.attention.choice import Choice
from launcher.models.attention.flash import FLASH
from launcher.models.attention.flex import FLEX
from launcher.models.attention.sdpa import SDPA
from launcher.models.attention.trial import objection
from launcher.models.attention.way import Kind, Way
from launcher.models.kernels import compiler
from launcher.models.packing import Packing

CPU, GPU = torch.device("cpu"), torch.device("cuda")
KIND = Kind(CPU, torch.float32, heads=4, key_heads=2, width=16, value_width=16, scale=0.3)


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


def alone(query, key, value, window=None, softcap=None, sinks=None, causal=True):
    """In float64, and written apart from the trial's own definition."""
    key, value = (one.repeat_interleave(2, dim=1) for one in (key, value))
    distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
    seen = (distance >= 0) & (distance < (window or len(query))) if causal else 1
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
    weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp() * seen
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


def assert_attends_as_if_alone(
    examples, way=None, device=CPU, dtype=torch.float32, widths=(16, 16), sinks=False, **settings
):
    packing, kept, places = Packing.sharing(examples, device)
    packing.choice, packing.causal = Choice(), settings.get("causal", True)
    if way:
        packing.choice.assume(way)
    torch.manual_seed(0)
    shapes = [(len(kept), 4, widths[0]), *((len(kept), 2, n) for n in widths), *[(4,)] * sinks]
    inputs = [torch.randn(shape).to(dtype).double().requires_grad_() for shape in shapes]
    narrow = [one.to(dtype).to(device) for one in inputs]
    found, _ = packed_attention(
        None,
        *(one.transpose(0, 1)[None] for one in narrow[:3]),
        None,
        sliding_window=settings.get("window"),
        softcap=settings.get("softcap"),
        s_aux=narrow[3] if sinks else None,
        packing=packing,
    )
    assert not way or packing.choice.names == [way.name]
    found = found[0].cpu().double()[places]
    parts = zip(*(one[places].split(list(map(len, examples))) for one in inputs[:3]), strict=True)
    settings["sinks"] = inputs[3] if sinks else None
    expected = torch.cat([alone(*part, **settings) for part in parts])
    gradient = torch.randn_like(expected)
    ours, theirs = ([one, *torch.autograd.grad(one, inputs, gradient)] for one in (found, expected))
    step = 1e-5 if dtype == torch.float32 else 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(ours[:4], theirs[:4], atol=step, rtol=step)
    if sinks:  # A sum over all tokens.
        assert (ours[4] - theirs[4]).norm() <= step * theirs[4].norm()


EXTRAS = [{}, {"window": 3}, {"softcap": 1.5}, {"sinks": True, "window": 3}, {"widths": (12, 6)}]
LONG = [np.arange(1000), np.arange(600).clip(max=20), np.arange(900).clip(max=550)]
UNSHARED = [np.full(length, n) for n, length in enumerate([5, 5, 1, 600])]


@pytest.mark.parametrize("extras", EXTRAS, ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_examples_with_shared_prefixes_attend_as_if_alone(seed, extras):
    assert_attends_as_if_alone(branching(seed), **extras)


@pytest.mark.parametrize(
    "extras", [{}, {"window": 70}, {"window": 600, "softcap": 1.5, "sinks": True}], ids=str
)
def test_so_do_long_ones(extras):
    assert_attends_as_if_alone(LONG, **extras)


@pytest.mark.parametrize("extras", [{}, {"softcap": 1.5}], ids=str)
def test_so_do_an_encoders(extras):
    assert_attends_as_if_alone(UNSHARED, causal=False, **extras)


@pytest.mark.parametrize("extras", [{}, {"sliding_window": 100}, {"softcap": 50.0}], ids=str)
def test_no_scores_and_no_mask_of_a_long_example_are_kept(extras):
    packing, kept, _ = Packing.sharing(LONG, CPU)
    inputs = [torch.randn(1, 2, len(kept), width, requires_grad=True) for width in (16, 16, 8)]
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: sizes.append(one.numel()), print):
        packed_attention(None, *inputs, None, packing=packing, **extras)
    assert 0 < max(sizes) <= sum(packing.contexts) * 2 * 16


@pytest.mark.parametrize("window", [None, 1, 128, 300])
@pytest.mark.parametrize("seed", range(3))
def test_the_block_mask_is_that_which_torch_makes_from_a_dense_one(seed, window):
    draw = np.random.RandomState(seed)
    examples = [np.arange(draw.randint(1, 900)).clip(max=draw.randint(400)) for _ in range(4)]
    packing = Packing.sharing(examples, CPU)[0]
    tokens = [(n, at) for n, length in enumerate(packing.contexts) for at in range(length)]
    own = [(n, at) for n, at in tokens if at >= packing.contexts[n] - packing.lengths[n]]
    keys, queries = torch.tensor(tokens), torch.tensor(own)
    back = queries[:, None, 1] - keys[:, 1]
    dense = (queries[:, None, 0] == keys[:, 0]) & (back >= 0) & (back < (window or len(keys)))
    theirs = torch_flex.create_block_mask(lambda b, h, q, k: dense[q, k], 1, 1, *dense.shape, CPU)
    ours = flex.block_lists(*flex.seen_keys(packing, window), len(keys))
    for number, part in enumerate(["kv", "full_kv", "q", "full_q"]):
        assert ours[2 * number].tolist() == getattr(theirs, f"{part}_num_blocks").tolist()
        assert ours[2 * number + 1].tolist() == getattr(theirs, f"{part}_indices").tolist()


@pytest.fixture
def graphs(monkeypatch):
    """FlexAttention as it is traced for a GPU, with torch's reference in place of its kernels."""
    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *_: None)
    flex.compiled_kernel.cache_clear()
    yield traced
    flex.compiled_kernel.cache_clear()


@pytest.mark.parametrize("sinks", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_flex_attention_is_right_at_all_lengths_and_windows_with_one_graph(graphs, sinks):
    way = replace(FLEX, takes=lambda kind: True, compiled=False)
    for examples, window in [(UNSHARED, None), (branching(0), 3), ([np.arange(1)], 3), (LONG, 70)]:
        assert_attends_as_if_alone(examples, way, softcap=1.5, window=window, sinks=sinks)
    assert len(graphs) == 1
    assert objection(way, replace(KIND, scale=0.25, softcap=50.0, window=4096, sinks=sinks)) is None
    assert len(graphs) == 2  # The trial also runs it without gradients.


def test_flex_attention_never_runs_uncompiled():
    """It would be right, and keep the scores of the whole row."""
    with torch.compiler.set_stance("force_eager"):
        assert "disabled" in objection(replace(FLEX, compiled=False), KIND)


@pytest.mark.slow
@torch.no_grad()
def test_the_compiled_flex_kernel_reads_the_block_mask_rightly():
    """torch's reference ignores the lists of blocks. A CPU has a real kernel, for forward only."""
    kind = replace(KIND, softcap=1.5)
    for examples, window in [(LONG, 300), (LONG, None), (branching(0), 3)]:
        packing, kept, _ = Packing.sharing(examples, CPU)
        query = torch.randn(len(kept), 4, 16)
        key, value = (packing.whole(torch.randn(len(kept), 2, 16)) for _ in range(2))
        given = query, key, value, None, replace(kind, window=window), packing
        torch.testing.assert_close(FLEX.attend(*given), BLOCKWISE.attend(*given))


def mistaken(**changes):
    def attend(query, key, value, sinks, kind, packing):
        wrong = replace(kind, **{name: change(kind) for name, change in changes.items()})
        return BLOCKWISE.attend(
            query, key, value, sinks if wrong.sinks else sinks - 99, wrong, packing
        )

    return attend


def halved_key_gradient(query, key, *others):
    return BLOCKWISE.attend(query, (key + key.detach()) / 2, *others)


def wrong_for_one_token(query, *others):
    return BLOCKWISE.attend(query, *others) * (len(query) > 1)


def without_a_kernel(*_):
    raise RuntimeError("out of resource: shared memory\nand a long trace")


@pytest.mark.parametrize(
    ("attend", "said"),
    [
        (mistaken(window=lambda kind: kind.window + 1), "its outputs differ"),
        (mistaken(softcap=lambda _: None), "its outputs differ"),
        (mistaken(sinks=lambda _: False), "its outputs differ"),
        (halved_key_gradient, "its gradients for the keys differ"),
        (wrong_for_one_token, "its outputs differ"),
        (without_a_kernel, "RuntimeError: out of resource: shared memory. Training"),
    ],
    ids=["window", "cap", "sinks", "gradient", "one token", "raises"],
)
def test_a_wrong_way_gives_the_next_with_a_note(attend, said):
    kind = replace(KIND, dtype=torch.bfloat16, window=4096, softcap=50.0, sinks=True)
    right = replace(BLOCKWISE, name="The right one")
    choice = Choice(fused=[Way("The wrong one", attend, lambda _: True), right])
    assert choice.way_for(kind) is BLOCKWISE
    assert choice.admit() is None
    (note,) = choice.notes
    assert choice.way_for(kind) is right
    assert note.startswith("The wrong one is off") and said in note and "The right one" in note


def test_running_out_of_memory_is_no_verdict_on_a_way():
    def attend(*_):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        objection(replace(SDPA, attend=attend), KIND)


def test_if_every_way_fails_the_reason_is_given():
    choice, votes = Choice(), iter([True, False] * 2)
    choice.way_for(KIND)
    assert "failed its trial on another rank" in choice.admit(lambda _: next(votes))


def test_a_way_that_fails_on_another_rank_is_left_here_too():
    choice, votes = (
        Choice(fused=[replace(BLOCKWISE, name="Fused")]),
        iter([True, False, True, True]),
    )
    choice.way_for(KIND)
    assert choice.admit(lambda own: own and next(votes)) is None
    assert choice.way_for(KIND) is SDPA and "another rank" in choice.notes[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [8, 256])
def test_rounding_does_not_fail_a_trial(dtype, width):
    kind = replace(KIND, dtype=dtype, width=width, value_width=width, scale=width**-0.5, window=99)
    assert objection(SDPA, kind) is None
    assert objection(BLOCKWISE, replace(kind, softcap=50.0, sinks=True)) is None


@pytest.mark.gpu
def test_a_token_that_many_share_gets_its_whole_gradient_in_half_precision():
    """Added up in bfloat16, as CUDA's `index_add` does, 512 halves would stop at 128."""
    packing, kept, _ = Packing.sharing([np.array([0, n]) for n in range(513)], GPU)
    packing.choice = Choice()
    packing.choice.assume(FLASH)
    zeros = torch.zeros(1, 1, len(kept), 8, dtype=torch.bfloat16, device=GPU)
    value = zeros.clone().requires_grad_()
    packed_attention(None, zeros, zeros, value, None, packing=packing)[0].sum().backward()
    assert value.grad[0, 0, 0, 0].item() == pytest.approx(1 + 513 / 2, rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "extras", [*(one for one in EXTRAS if "softcap" not in one), {"widths": (256, 256)}], ids=str
)
def test_examples_attend_as_if_alone_in_the_variable_length_kernel(extras, dtype):
    assert_attends_as_if_alone(branching(0, longest=300), FLASH, GPU, dtype, **extras)


class LikeAmds(VariableLength):
    """AOTriton pads the log-sum-exp to the longest example, and lays windows from the first key."""

    def forward(self, *inputs):
        assert self.window is None or torch.equal(*self.edges)
        attended, logsumexp, state = super().forward(*inputs)
        parts = logsumexp.T.split(self.edges[0].diff().tolist())
        return attended, torch.nn.utils.rnn.pad_sequence(parts, True, torch.nan).mT, state

    def backward(self, *given):
        *tensors, padded, state = given
        parts = [one[:, :n] for one, n in zip(padded, self.edges[0].diff().tolist(), strict=True)]
        return super().backward(*tensors, torch.cat(parts, 1), state)


@pytest.mark.gpu
@pytest.mark.simulated
def test_so_they_do_with_the_conventions_of_amds_kernel(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(flash, "VariableLength", LikeAmds)
    examples = branching(0, longest=40)
    assert_attends_as_if_alone(examples, FLASH, GPU, torch.bfloat16, window=3, sinks=True)


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True])
def test_a_gpu_takes_the_best_way_for_each_kind(compiles):
    if compiles:
        pytest.importorskip("triton")
    wide = replace(KIND, device=GPU, dtype=torch.bfloat16, width=256, value_width=256, gpu=True)
    wide = replace(wide, scale=1 / 16, window=1024)
    expected = {
        wide: FLASH,
        replace(wide, sinks=True): FLASH,
        replace(wide, causal=False, window=None): FLASH,
        replace(wide, softcap=50.0): FLEX if compiles else BLOCKWISE,
        replace(wide, dtype=torch.float32): SDPA,
    }
    choice, before = Choice(), compiler.is_on()
    for kind in expected:
        choice.way_for(kind)
    compiler.turn(compiles)
    try:
        assert choice.admit() is None
    finally:
        compiler.turn(before)
    assert [choice.way_for(kind).name for kind in expected] == [w.name for w in expected.values()]
    assert ["torch.compile" in note for note in choice.notes] == [True] * (not compiles)
