"""No kernel computes for a run before it has agreed with the module that it stands for.

The comparison is made during a pass through the engine, when the first module of each kind is
called. Only then does every engine have that module's weights at hand.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from launcher.models.kernels.comparison import Differs, compare
from launcher.models.kernels.kernel import Slot


@dataclass
class Verdicts:
    """Of one rank."""

    passed: set[int] = field(default_factory=set)
    """The numbers of the kinds of module."""
    failed: dict[str, str] = field(default_factory=dict)
    """Why, by the kernel's name."""


class Admission:
    def __init__(self, slots: Sequence[Slot]) -> None:
        """Before an engine takes the model, while all ranks have the same."""
        self.verdicts = Verdicts()
        self.tried = False
        numbers: dict[object, int] = {}
        self._kinds: dict[Slot, int] = {}
        for slot in slots:
            kind = slot.kernel.name, slot.kernel.forward, _structure(slot.module)
            self._kinds[slot] = numbers.setdefault(kind, len(numbers))
            slot.trial = self._trial

    def conclude(self, everyone: Sequence[Verdicts]) -> tuple[list[str], dict[str, str]]:
        """Leave on what has passed on every rank. Gives its names, and why others have failed."""
        failed = {name: why for one in everyone[::-1] for name, why in one.failed.items()}
        passed = set.intersection(*(one.passed for one in everyone))
        for slot, kind in self._kinds.items():
            slot.on, slot.trial = kind in passed and slot.kernel.name not in failed, None
        return list(dict.fromkeys(slot.kernel.name for slot in self._kinds if slot.on)), failed

    def _trial(self, slot: Slot, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        kind, name, verdicts = self._kinds[slot], slot.kernel.name, self.verdicts
        self.tried = True
        if name not in verdicts.failed and kind not in verdicts.passed:
            where = type(slot.module).__name__
            try:
                if compare(slot.kernel, slot.module, args, kwargs):
                    verdicts.passed.add(kind)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Differs as difference:
                verdicts.failed[name] = f"in {where}, {difference}"
            except Exception as error:  # A kernel may be anyone's code.
                cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
                verdicts.failed[name] = f"in {where}, it raised {cause}"
        return kind in verdicts.passed and name not in verdicts.failed


def _structure(module: nn.Module) -> object:
    """Whole numbers are left out: one may be its layer's, and sizes show in the shapes."""
    return tuple(
        (
            type(one),
            *((k, v) for k, v in vars(one).items() if isinstance(v, float | bool | str)),
            *((p.shape, p.dtype, p.requires_grad) for p in one.parameters(recurse=False)),
        )
        for one in module.modules()
    )
