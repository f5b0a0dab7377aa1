"""Small functions are compiled once, by the real compiler, and run as written without it."""

import threading

import pytest
import torch
import torch._inductor.config
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from launcher.models.kernels import compiler
from launcher.models.kernels.rope import Rope
from launcher.models.kernels.table import fuse
from launcher.models.precision import autocast


@pytest.fixture
def failures(monkeypatch):
    """Compiling is on, with nothing compiled yet."""
    monkeypatch.setattr(compiler, "_state", compiler._CompilerState())
    causes = []
    compiler.turn(True, compiler.Observer(failed=causes.append))
    return causes


def use_backend(monkeypatch, backend):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, **k: real(*a, **k, backend=backend))


def norm_and_rotate(norm, rope, batch, length, offset=0, wider=0):
    values = torch.arange(offset + batch * length * 4 * (16 + wider)).sin().requires_grad_()
    heads = values[offset:].view(batch, length, 4, -1)[..., :16]
    angles = torch.arange(length * 16).view(1, length, 16)

    def forward():
        queries = norm(heads).transpose(1, 2)
        outputs = rope(queries, queries[:, :1].clone(), angles.cos(), angles.sin())
        return torch.cat([one.cos().flatten() for one in outputs])

    with torch.no_grad():
        evaluated = forward()
    with autocast(values.device, torch.bfloat16):
        recomputed = checkpoint(forward, use_reentrant=False)
    grads = [torch.autograd.grad(one.sum(), values) for one in (forward(), recomputed)]
    return evaluated, recomputed, grads


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_no_shape_or_mode_compiles_again(backend, failures, monkeypatch):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph if backend == "eager" else torch._inductor.compile(graph, inputs)

    use_backend(monkeypatch, counting)
    plain, fused = ((LlamaRMSNorm(16), Rope(apply_rotary_pos_emb)) for _ in range(2))
    assert [len(fuse(one)) for one in fused] == [1, 1]

    def check(*shape, **layout):
        found, expected = (norm_and_rotate(*one, *shape, **layout) for one in (fused, plain))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

    check(1, 7)
    assert len(graphs) == 4  # Of the norm and the rotation, each way.
    for shape in [(1, 1), (1, 2), (1, 4), (1, 16), (3, 5), (2, 1), (1, 5000)]:
        check(*shape)
    check(1, 9, offset=1)
    assert len(graphs) == 4
    for length in (3, 8, 20):
        check(1, length, wider=16)
    assert len(graphs) == 6  # The norm's, for rows that lie apart.
    assert failures == []


@compiler.compiled
def doubled(rows):
    return rows.mul_(2)


def test_a_layout_whose_strides_follow_the_rows_runs_as_written(failures, monkeypatch):
    use_backend(monkeypatch, lambda *_: pytest.fail("It was compiled."))
    for rows in (3, 5):
        doubled(columns := torch.ones(4, rows).T)
        assert columns.eq(2).all()
    assert failures == []


@compiler.compiled
def by_size(rows):
    return rows * 2 if len(rows) < 2000 else rows + rows


def test_rows_beyond_what_the_first_graph_holds_for_take_one_more_graph(failures, monkeypatch):
    """Inductor makes such a choice on a GPU, between indices of 32 and of 64 bits."""
    graphs = []
    use_backend(monkeypatch, lambda graph, _: graphs.append(graph) or graph)
    assert all(by_size(torch.ones(rows, 4)).eq(2).all() for rows in (3, *range(2000, 2012), 5))
    assert (len(graphs), failures) == (2, [])


def test_without_a_compiler_it_fails_once_and_runs_as_written(failures):
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}):
        assert all(doubled(torch.ones(3, width)).eq(2).all() for width in (4, 5))
    (cause,) = failures
    assert "compiler" in cause and not compiler.is_on()


def test_what_is_compiled_wrongly_for_many_rows_is_not_used(failures, monkeypatch):
    def first_rows_only(graph, inputs):
        def wrong(*given):
            rows = next(one for one in given if torch.is_tensor(one))
            rows[:1024] *= 2
            return (rows,)

        return wrong

    use_backend(monkeypatch, first_rows_only)
    assert all(doubled(torch.ones(rows, 4)).eq(2).all() for rows in (3, 2000))
    assert failures == ["compiled, doubled gives other values"]


def test_compiling_is_progress_and_starts_no_workers(failures, monkeypatch):
    beat, seen = threading.Event(), []
    compiler.turn(True, compiler.Observer(heartbeat=beat.set))

    def slow(graph, inputs):
        seen.extend([beat.wait(30), torch._inductor.config.compile_threads])
        return graph

    use_backend(monkeypatch, slow)
    with torch._inductor.config.patch(compile_threads=32):
        doubled(torch.ones(3, 4))
    assert seen == [True, 1]
