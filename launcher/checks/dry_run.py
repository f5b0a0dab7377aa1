"""Runs a shrunken copy of the model, to choose the adapter's targets and to try it with them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from launcher.artifacts import kinds
from launcher.artifacts.pinned import PinnedModel
from launcher.checks import skeleton
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.models import shrunken
from launcher.models.experts import expert_warnings
from launcher.models.full import Full
from launcher.models.loading import on_copy
from launcher.models.targets import choose_targets
from launcher.runs.batching import Batching
from launcher.runs.size import ModelSize
from launcher.runs.targets import Targets
from launcher.tasks.planned import planned_batching

_UNTRIED = (
    "model.name: no shrunken copy of {} could be trained on this machine's CPU, so the job will be "
    "the first to try it."
)


@dataclass
class Findings:
    adapted: Any
    """The full-size skeleton."""
    size: ModelSize
    targets: Targets | None
    batching: Batching | None
    warnings: list[str]


def examine(
    config: Config,
    model: PinnedModel,
    init_from: PinnedModel | None,
    new_token_ids: Sequence[int],
    targets: Targets | None = None,
    older: bool = False,
) -> Findings:
    """`targets` are those of a run that has begun, and `older` says that an old release did it."""
    base = skeleton.checked_base(config, model, init_from, older)
    copy = shrunken.build(config, model)
    if not (targets or config.full):
        targets = choose_targets(config, model, init_from, base, copy, all_linear=older)
    adapted, size = skeleton.adapted_skeleton(config, model, init_from, new_token_ids, (), targets)
    found = Findings(adapted, size, targets, None, list(expert_warnings(adapted)))
    with shrunken.quietly():
        tried = None if copy is None else _tried(config, model, init_from, targets, copy)
        if tried is None:
            found.warnings.append(_UNTRIED.format(model.name))
        else:
            with suppress(Exception):  # The copy may be at fault, and the job finds it out anyway.
                found.batching = planned_batching(tried, kinds.kind(config, model))
    return found


def _tried(
    config: Config,
    model: PinnedModel,
    init_from: PinnedModel | None,
    targets: Targets | None,
    copy: PreTrainedModel,
) -> nn.Module | None:
    """The copy with its adapter. None if the copy, and not the adapter, is at fault."""
    if targets is None:
        return Full(copy, kinds.kind(config, model), ())
    names = {module: name for name, module in copy.named_modules()}
    try:
        adapted = on_copy(config, model, init_from, targets, copy)
    except InputError:  # It fits the real model, so its blocks do not divide the copy's widths.
        again = shrunken.build(config, model)
        return None if again is None else Full(again, kinds.kind(config, model), ())
    try:
        shrunken.train_once(copy)
    except Exception as error:  # A model's own code may raise anything.
        if not _trains_alone(config, model):
            return None
        with suppress(Exception), _entered(copy) as inside:
            shrunken.loss(copy)
        layers = (getattr(one, "base_layer", one) for one in reversed(inside))
        where = next((names[one] for one in layers if one in names), "the backward pass")
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"adapter: {model.name} runs without this adapter, but with it fails in "
            f"{where or 'the forward pass'}: {cause} (on a shrunken copy). Keep the adapter off "
            "the modules there, with adapter.target_modules or adapter.exclude_modules."
        ) from None
    return adapted


def _trains_alone(config: Config, model: PinnedModel) -> bool:
    with suppress(Exception):
        if (copy := shrunken.build(config, model)) is not None:
            shrunken.train_once(copy.requires_grad_(True))
            return True
    return False


@contextmanager
def _entered(model: nn.Module) -> Iterator[list[nn.Module]]:
    """The modules whose forward has begun and has not returned, outermost first."""
    inside: list[nn.Module] = []

    def note(entering: bool, module: nn.Module, *_: Any) -> None:
        inside[:] = [*inside, module] if entering else inside[:-1]

    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(partial(note, True)))
            stack.enter_context(module.register_forward_hook(partial(note, False)))
        yield inside
