"""Which modules a gradient reaches, and which only pass for linear layers, as a pass shows."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.models import shrunken
from launcher.models.mixture import mixture_of

_LONG_ROW = 272
"""Some modules work only on whole blocks of tokens."""


@dataclass
class Reach:
    """An expert's linear layers go by the names that all experts share."""

    idle: set[str] = field(default_factory=set)
    """Modules and parameters on which an adapter would never learn."""
    irregular: set[str] = field(default_factory=set)
    """Subclasses of `nn.Linear` that compute something else than `x @ weight.T + bias`."""


def indexers(base: nn.Module) -> set[str]:
    """The modules that only pick the keys of a sparse attention, and all that they hold."""
    return {
        inner
        for name, module in base.named_modules()
        if name.endswith("indexer") or re.search("Indexer$", type(module).__name__)
        for inner, _ in module.named_modules(prefix=name)
    }


def reach_of(copy: PreTrainedModel) -> Reach:
    """`copy` is a shrunken one."""
    shared, found = mixture_of(copy).listed, Reach()
    parameters = dict(copy.named_parameters(remove_duplicate=False))
    modules = {name: one for name, one in copy.named_modules() if [*one.parameters(False)]}
    linear = {name for name, one in modules.items() if isinstance(one, nn.Linear)}
    called: set[str] = set()
    reached: set[str] = set()

    def note(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        called.add(name)
        if name in linear and inputs and not _is_linear(module, inputs[0], output):
            found.irregular.add(shared.get(name, name))

    def run(tokens: int) -> set[str]:
        # The graph alone tells, so nothing is kept for a backward pass.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
            leaves = set(_leaves(shrunken.loss(copy, tokens)))
        names = [name for name, one in parameters.items() if one in leaves]
        # An adapter is bypassed if its module's weight is read, and the module is not called.
        names += called & {name.rpartition(".")[0] for name in names}
        reached.update(shared.get(name, name) for name in names)
        return {shared.get(name, name) for name in [*modules, *parameters]} - reached

    with shrunken.quietly(), ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(note, name)))
        stack.callback(copy.requires_grad_, False)
        for parameter in parameters.values():
            parameter.requires_grad_(parameter.is_floating_point())
        found.idle = run(shrunken.TOKENS)
        if found.idle & linear - indexers(copy):
            with suppress(Exception):  # The model may have fewer positions.
                found.idle = run(_LONG_ROW)
    return found


def _is_linear(layer: Any, x: Tensor, output: Any) -> bool:
    if type(layer).forward is nn.Linear.forward:
        return True
    if not isinstance(output, Tensor) or output.shape != (*x.shape[:-1], layer.out_features):
        return False
    with torch.no_grad():
        expected = nn.functional.linear(x.float(), layer.weight, layer.bias)
        return bool((output - expected).norm() <= 1e-2 * expected.norm())


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        if (leaf := getattr(node, "variable", None)) is not None:
            yield leaf
