"""benchmarks/gpu_cost.py counts what can be worked out by hand, and the launcher stays ahead."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from benchmarks import gpu_cost
from benchmarks.counting.cases import CASES
from benchmarks.counting.counter import KernelCount
from benchmarks.counting.launches import Launch
from benchmarks.counting.trainers import plain_peft
from launcher.compat.patching import replaced
from launcher.models.kernels.compiler import compiled

ROWS, WIDTH = 4096, 2048
BYTES = ROWS * WIDTH * 2


def kernels(function, *shapes):
    run = KernelCount()
    tensors = [run.hollow(shape, torch.bfloat16) for shape in shapes or [(ROWS, WIDTH)]]
    with run.counting():
        function(*tensors)
    return [(one.kind, one.moved, one.flops) for one in run.launches]


def moved(function, *shapes):
    return [size for _, size, _ in kernels(function, *shapes)]


def test_a_kernel_takes_as_long_as_its_slower_part():
    assert Launch("", "matmul", 27 * 10**8, 14e11).seconds == pytest.approx(2e-3)
    assert Launch("", "lora", 81 * 10**8, 14e11).seconds == pytest.approx(3e-3)
    assert Launch("", "attention", 0, 3e11).seconds == pytest.approx(1e-3)
    assert Launch("", "elementwise", 8).seconds == 2.5e-6


def test_each_operation_moves_its_tensors_and_a_view_is_free():
    assert moved(lambda x: x.T[:1024].unsqueeze(0)) == []
    assert moved(lambda x: x.float()) == [3 * BYTES]
    assert moved(lambda x: x[:, :1024].neg()) == [BYTES]
    assert moved(lambda x: x * x[0].expand_as(x)) == [2 * BYTES + 2 * WIDTH]
    assert moved(lambda x: functional.dropout(x, 0.1)) == [2.5 * BYTES]
    assert kernels(torch.mm, (ROWS, WIDTH), (WIDTH, WIDTH)) == [
        ("matmul", 2.5 * BYTES, 2 * ROWS * WIDTH * WIDTH)
    ]
    assert kernels(torch.Tensor.addmm_, (ROWS, WIDTH), (ROWS, 16), (16, WIDTH)) == [
        ("lora", 2 * BYTES + 32 * (ROWS + WIDTH), 2 * ROWS * 16 * WIDTH)
    ]


def normalized(rows):
    return rows * rows.square().mean(1, keepdim=True).rsqrt()


def around_a_product(rows, weight):
    return ((rows + 1) @ weight).relu()


def test_a_compiled_function_has_the_kernels_that_inductor_makes():
    assert sum(moved(normalized)) > 5 * BYTES
    assert moved(compiled(normalized)) == [2 * BYTES]
    assert moved(lambda x: compiled(normalized)(x.T)) == moved(lambda x: normalized(x.T))
    found = kernels(compiled(around_a_product), (ROWS, WIDTH), (WIDTH, WIDTH))
    assert found == [
        ("elementwise", 2 * BYTES, 0),
        ("matmul", 2.5 * BYTES, 2 * ROWS * WIDTH * WIDTH),
        ("elementwise", 2 * BYTES, 0),
    ]


def test_all_trainers_do_the_models_products():
    """Each weight forward and backward, but for the inputs of the first layer's q, k and v."""
    layer, first = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 4096 * (4096 + 2 * 1024)
    products = 8192 * (4 * layer - 2 * first) + 4096 * 4 * 4096 * 128256
    for trainer in ("launcher", "plain_peft"):
        launches = gpu_cost.count(CASES["llama-8b"], trainer, 1).launches
        flops = {
            kind: sum(one.flops for one in launches if one.kind == kind)
            for kind in ("matmul", "attention")
        }
        assert flops["matmul"] == pytest.approx(products, rel=0.01)
        assert flops["attention"] == 3.5 * 4 * 8 * 1024**2 / 2 * 4096


@pytest.mark.parametrize(
    "name",
    [
        "llama-8b",
        *(pytest.param(f"llama-8b-{n}", marks=pytest.mark.slow) for n in ("dropout", "nf4")),
    ],
)
def test_the_launcher_is_counted_well_ahead_of_plain_peft(name):
    ours, theirs = (gpu_cost.cost(CASES[name], one)["ms"] for one in ("launcher", "plain_peft"))
    assert theirs / ours >= 1.55


@pytest.mark.slow
def test_like_trl_the_fused_rival_does_not_widen_the_inputs_of_a_quantized_base():
    def cast(name):
        launches = gpu_cost.count(CASES[name], "fused_peft", 2).launches
        return sum(one.moved for one in launches if one.name == "_to_copy")

    assert cast("llama-8b-nf4") < cast("llama-8b") / 2


def test_scores_are_found_where_they_are_kept():
    case = replace(CASES["gemma-2-9b"], period=1)

    def keeps(trainer):
        return gpu_cost.keeps_scores(case, trainer, gpu_cost.count(case, trainer, 2))

    def eager(model, rows, length):
        forward = plain_peft(model, rows, length)
        model.set_attn_implementation("eager")
        return forward

    with replaced(gpu_cost, "TRAINERS", gpu_cost.TRAINERS | {"eager": eager}):
        assert keeps("eager") and not keeps("launcher")
