"""A copy of an architecture that is small enough to run on a login node, with random weights.

It keeps every layer, so each module has the name and the part that it has in the real model. The
widths, the vocabulary and the numbers of heads and experts shrink. An attention head keeps its
size, on which the rotary settings depend.
"""

import copy
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from functools import partial
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.models import architecture

MOST_PARAMETERS = 100_000_000
"""A copy with more is not built. They take 400 MB."""
TOKENS = 16
_VOCABULARY = 512

_CAPS = {
    r"vocab\w*_size|vocab$": _VOCABULARY,
    r"experts_per_tok|(expert|moe|router)\w*_(top_?)?k$|top_?k_experts|^top_k$"
    r"|(active|selected)_experts": 2,
    r"shared_experts?$|^n_group$|^num_expert_group$|^topk_group$": 1,
    r"experts$|expert_(num|count)$": 4,
    r"(?<!value)_groups$": 2,
    r"intermediate|ffn\w*_(size|dim)|^d_ff$|^dff$|n_inner|ff_dim|rank$|per_layer_input$": 64,
    r"^linear_\w*head_dim$": 32,
    r"state_size$|d_state$|(?<!attention_)chunk_size$": 8,
    r"compress\w*_(rate|ratio)": 4,
}
"""The most that a setting may be, by the first pattern that is found in its name."""
_HEADS = re.compile(r"heads(_per_layer)?$|n_head$|head_kv$")
_SHARED_HEADS = re.compile(r"key_value|kv")
_WIDTH = re.compile(r"hidden_(size|dim)$|d_(model|ssm|inner)$|embed\w*_(size|dim)$|n_embd|_width$")


def build(config: Config, model: PinnedModel) -> PreTrainedModel | None:
    """The smallest copy that runs, frozen and in float32 on the CPU.

    None says nothing against the model: the shrinking may be at fault, or it may need a GPU.
    """
    settings = architecture.settings(config, model)
    for scale in [*_scales(settings.get_text_config()), None]:
        with suppress(Exception), quietly():  # A model's own code may raise anything.
            small = copy.deepcopy(settings)
            small.dtype = small.get_text_config().dtype = torch.float32
            if scale:
                _shrink(small.get_text_config(), scale)
            with torch.device("meta"):
                base = architecture.build(config, model, small)
            if base.num_parameters() > MOST_PARAMETERS:
                continue
            _fill(base)
            loss(base)
            return base
    return None


def loss(base: PreTrainedModel, tokens: int = TOKENS) -> Tensor:
    """A number that depends on all that the model computes for a row of text in training."""
    rows = min(len(base.get_input_embeddings().weight), _VOCABULARY)
    ids = 3 + torch.arange(tokens)[None] * 7 % (rows // 2)
    base.train()
    taken = signature(base.forward).parameters
    caches = "use_cache" in taken or any(p.kind is Parameter.VAR_KEYWORD for p in taken.values())
    options = {"use_cache": False} if caches else {}
    output = base(input_ids=ids, return_dict=True, **options)
    values: Tensor = output["logits" if "logits" in output else "last_hidden_state"]
    return values.float().square().mean()


def train_once(base: PreTrainedModel) -> None:
    """A forward and a backward pass, which holds the activations of one layer at a time."""
    with ExitStack() as stack:
        for layer in base.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
                stack.callback(delattr, layer, "forward")
        if (value := loss(base)).requires_grad:
            value.backward()
    base.zero_grad()


@contextmanager
def quietly() -> Iterator[None]:
    """On one thread, without the libraries' remarks, and with random numbers of its own."""
    threads, verbosity = torch.get_num_threads(), logging.get_verbosity()
    torch.set_num_threads(1)
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            with torch.enable_grad():
                yield
    finally:
        torch.set_num_threads(threads)
        logging.set_verbosity(verbosity)


def _scales(text: PreTrainedConfig) -> list[Fraction]:
    """For the width and the heads: down to two heads, by a factor that all share, and none."""
    numbers = {key: value for key, value in vars(text).items() if type(value) is int and value > 0}
    heads = [
        n for key, n in numbers.items() if _HEADS.search(key) and not _SHARED_HEADS.search(key)
    ]
    widths = [n for key, n in numbers.items() if _WIDTH.search(key)]
    if max(widths, default=0) <= 128:
        return [Fraction(1)]
    names = ("num_attention_heads", "num_heads")
    main = next((n for name in names if (n := numbers.get(text.attribute_map.get(name, name)))), 0)
    least = Fraction(2, main) if main else Fraction(128, max(widths))
    shared = math.gcd(*heads, *widths)
    most = min(int(1 / least), min(heads, default=shared) // 2)
    whole = max((n for n in range(1, most + 1) if shared % n == 0), default=1)
    return list(dict.fromkeys([min(least, Fraction(1)), Fraction(1, whole), Fraction(1)]))


def _shrink(text: PreTrainedConfig, scale: Fraction) -> None:
    by_layer = text.to_dict().get("per_layer_config") or {}
    vars(text).update({key: _smaller(key, value, scale) for key, value in vars(text).items()})
    if by_layer:
        text.per_layer_config = {
            layer: {key: _smaller(key, value, scale) for key, value in own.items()}
            for layer, own in by_layer.items()
        }


def _smaller(key: str, value: Any, scale: Fraction) -> Any:
    if isinstance(value, PreTrainedConfig):
        _shrink(value, scale)
    elif isinstance(value, dict):
        return {name: _smaller(f"{key}_{name}", one, scale) for name, one in value.items()}
    elif type(value) in (list, tuple):
        return type(value)(_smaller(key, one, scale) for one in value)
    if type(value) is not int or value <= 0:
        return value
    if key in ("pad_token_id", "pad_index"):  # The embedding must have this row.
        return min(value, _VOCABULARY - 1)
    for pattern, most in _CAPS.items():
        if re.search(pattern, key):
            return min(value, most)
    if _HEADS.search(key):
        return min(value, max(round(value * scale), 1 if _SHARED_HEADS.search(key) else 2))
    if _WIDTH.search(key) and scale < 1:
        return math.ceil(value * scale / 8) * 8  # Some kernels want aligned rows.
    return value


@torch.no_grad()
def _fill(base: PreTrainedModel) -> None:
    """With the model's own initial values, less the zeros, behind which a path would hide."""
    for module in base.modules():
        for name, old in [*module.named_parameters("", False), *module.named_buffers("", False)]:
            if old.is_meta:
                dtype = torch.float32 if old.is_floating_point() else old.dtype
                new = torch.zeros(old.shape, dtype=dtype)
                is_parameter = isinstance(old, nn.Parameter)
                setattr(module, name, nn.Parameter(new, False) if is_parameter else new)
    base.init_weights()
    for parameter in base.parameters():
        if parameter.is_floating_point() and (parameter.ndim == 1 or not parameter.any()):
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
