"""Dropout's masks are random, and follow from the seed, the step, the layer and the text alone."""

import copy
import itertools

import numpy as np
import peft
import pytest
import torch
from torch import nn

from launcher.engines.engine import blocks
from launcher.models import dropout, head
from launcher.models.dropout import TokenDropout
from launcher.models.kernels import compiler
from launcher.models.kernels.table import fuse
from launcher.tasks.causal import CausalLoss, MicroBatch, all_labelled
from tests import reference, tiny
from tests.matrix import slow_except
from tests.tasks import cases
from tests.training import runs

CPU = torch.device("cpu")
SIDE = 512
TEXT = np.full(SIDE, 7)
"""One token over and over is the hardest case for a hash."""


def mask(p=0.5, seed=0, name="layers.0.q_proj", text=TEXT, causal=True):
    dropout.begin(seed)
    with dropout.of_tokens(torch.from_numpy(dropout.token_keys([text], causal))):
        return TokenDropout(p, name)(torch.ones(len(text), SIDE, dtype=torch.float64))


def standard(p, **options):
    """With a mean of 0 and a variance of 1, if it is what it should be."""
    return (mask(p, **options) - 1) / (p / (1 - p)) ** 0.5


def assert_normal(scores):
    assert abs(scores.mean()) < 5 / scores.numel() ** 0.5
    assert scores.std() == pytest.approx(1, abs=5 / (2 * scores.numel()) ** 0.5)


@pytest.mark.parametrize("p", [0.05, 0.5, 0.9])
def test_each_row_and_each_column_is_dropped_at_the_rate(p):
    assert mask(p).unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    for axis in (0, 1):
        assert_normal(standard(p).sum(axis) / SIDE**0.5)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_rows_and_columns_are_independent(p):
    """The spread of the products of two rows also shows a relation within a rectangle."""
    first, second = torch.triu_indices(SIDE, SIDE, 1)
    for values in (standard(p), standard(p).T):
        scores = (values @ values.T)[first, second] / SIDE**0.5
        assert abs(scores.mean()) < 0.02 and abs(scores.std() - 1) < 0.02
        assert scores.abs().max() < 7


@pytest.mark.parametrize(
    "other",
    [
        {"seed": 1},
        {"seed": 2**32},
        {"name": "layers.1.q_proj"},
        {"name": "layers.0.k_proj"},
        {"text": np.r_[8, TEXT[1:]]},
    ],
    ids=lambda other: next(iter(other)),
)
def test_another_step_layer_or_text_has_an_independent_mask(other):
    products = standard(0.3) * standard(0.3, **other)
    for axis in (0, 1):
        assert_normal(products.sum(axis) / SIDE**0.5)


def test_only_a_causal_model_has_the_same_masks_on_a_common_prefix():
    other = np.r_[TEXT[:100], 8, TEXT[101:]]
    for causal, common in [(True, 100), (False, 0)]:
        same = (mask(causal=causal) == mask(causal=causal, text=other)).all(1)
        assert same.tolist() == [True] * common + [False] * (SIDE - common)


def by_definition(name, text, width, p):
    """In whole numbers that do not overflow."""
    rows = dropout.token_keys([text], causal=True).astype(np.int64)
    columns = TokenDropout(p, name).mask((1, width), CPU).columns.numpy().astype(np.int64)
    return torch.from_numpy((np.outer(rows, columns) + 2**31) % 2**32 >= int(p * 2**32)) / (1 - p)


TEXTS = [np.array([5, 6, 7, *range(start, start + size)]) for start, size in [(9, 8), (20, 3)]]
TEXTS.append(np.arange(30, 44))
LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]


def adapted(folder, **options):
    base = reference.base(tiny.model(folder, tie_word_embeddings=False))
    options = {"lora_dropout": 0.3, "target_modules": LINEARS, "init_lora_weights": False} | options
    return peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **options)).train()


def gradient(model):
    return torch.cat([one.grad.flatten() for one in model.parameters() if one.requires_grad])


class Given(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, inputs):
        return inputs * self.mask


def in_plain_peft(model):
    """Each text alone, with its masks written out."""
    losses = []
    for text in TEXTS:
        for name, layer in list(model.named_modules()):
            if hasattr(layer, "lora_dropout"):
                own = by_definition(name, text, layer.in_features, 0.3)
                layer.lora_dropout["default"] = Given(own)
        ids = torch.from_numpy(text)[None]
        losses.append(model(input_ids=ids, labels=ids).loss * (len(text) - 1))
    torch.stack(losses).sum().backward()
    return torch.stack(losses), gradient(model)


@pytest.mark.parametrize(
    ("mode", "kernels", "dora"),
    slow_except(
        [("packed", "fused", False), ("single", "fused", False), ("padded", "none", True)],
        [
            *itertools.product(["packed", "padded", "single"], ["fused", "none"], [False, True]),
            ("packed", "compiled", False),
        ],
    ),
)
def test_any_batch_gives_what_peft_gives_with_these_masks(
    mode, kernels, dora, tmp_path, monkeypatch, request
):
    """Its layers are recomputed, a prefix is shared, and the head takes its rows in chunks."""
    monkeypatch.setattr(head, "rows_in_a_chunk", lambda *_: 10)
    plain = adapted(tmp_path, use_dora=dora)
    model = copy.deepcopy(plain)
    dropout.install(model)
    model.get_base_model().activation_checkpointing_enable()
    for layer in blocks(model) if kernels != "none" else ():
        fuse(layer, ["lora", "mlp"])
    request.addfinalizer(lambda: compiler.turn(False))
    compiler.turn(kernels == "compiled", compiler.Observer(failed=pytest.fail))
    loss = CausalLoss(model, torch.float32)
    loss.batcher.use(mode)
    dropout.begin(11)
    sharing = (lambda length: None) if mode == "packed" else None
    losses = loss(MicroBatch.of([all_labelled(text) for text in TEXTS], 0, CPU, sharing))
    losses.sum().backward()
    for ours, theirs in zip((losses, gradient(model)), in_plain_peft(plain), strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


def test_an_expert_that_happens_to_get_all_tokens_has_the_mask_that_it_has_with_some():
    model = nn.ModuleDict({"experts": nn.ModuleList([nn.Linear(64, 4)])})
    config = peft.LoraConfig(target_modules=["experts.0"], lora_dropout=0.5)
    dropout.install(peft.inject_adapter_in_model(config, model))
    own = model["experts"][0].lora_dropout["default"]
    with dropout.of_tokens(torch.from_numpy(dropout.token_keys([TEXT[:5]], causal=True))):
        of_all, of_some = own(torch.ones(5, 64)), own(torch.ones(2, 64))
    assert of_all.equal(of_some[:1].expand(5, -1)) and not of_all.all()


def new_run(folder, kind, llama, dropping=True, **engine):
    adapter = {"lora_dropout": 0.3 * dropping, "r": 4, "lora_alpha": 8}
    if kind == "boft":
        adapter = {"type": "boft", "boft_dropout": 0.3 * dropping}
    sections = {"adapter": adapter, "train": {"steps": 3, "warmup_steps": 0}, "engine": engine}
    if kind in cases.KINDS:
        return cases.new_run(folder, kind, **sections)
    return runs.new_run(folder, llama, **sections)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("kind", "first", "then"),
    slow_except(
        [("sft", "fsdp", "zero3"), ("embedding", "ddp", "ddp")],
        [("sft", "fsdp", "zero3"), ("sft", "zero2", "fsdp")]
        + [(kind, "ddp", "ddp") for kind in ("boft", *cases.KINDS)],
    ),
)
def test_a_run_with_dropout_does_not_depend_on_its_layout(kind, first, then, llama, tmp_path):
    whole = new_run(tmp_path / "whole", kind, llama, token_budget=10**5, kernels="none")
    spread = new_run(tmp_path / "spread", kind, llama, token_budget=100)
    without = new_run(tmp_path / "without", kind, llama, dropping=False)
    assert runs.train(whole) and runs.train(without)
    assert not runs.train(spread, first, 2, stop_after_lines=1)
    assert runs.train(spread, then, 2, checkpointing=True)
    for key in ("loss", "grad_norm"):
        assert runs.column(spread, key) == pytest.approx(runs.column(whole, key), rel=1e-4)
    found, expected = runs.adapter(spread.adapter), runs.adapter(whole.adapter)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    norms = runs.column(whole, "grad_norm")
    assert runs.column(without, "grad_norm") != pytest.approx(norms, rel=1e-3)
