"""Counts the operations of a training step."""

from collections import Counter

from torch.utils._python_dispatch import TorchDispatchMode

from launcher.data.cache import Prepared
from launcher.distributed.control import Control
from launcher.training import assembly


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.copied = Counter(), 0
        self.watched = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.name()
        self.calls[name] += 1
        if name in ("aten::copy_", "aten::_to_copy", "aten::clone"):
            source = arguments[name == "aten::copy_"]
            self.copied += source.numel() * (source.untyped_storage().data_ptr() in self.watched)
        return function(*arguments, **options or {})

    def count(self, *words):
        return sum(n for name, n in self.calls.items() if any(word in name for word in words))


def built(world, run, control=None):
    plan = run.plan()
    return assembly.build(
        run, run.config(), plan, Prepared(plan.data.cache), world, control or Control()
    )


def passes_of_a_step(loop):
    indices = list(range(6))
    work = loop.task.work(loop.examples, indices, 1)
    loop.task.module.train()
    with Operations() as seen:
        loop.passes.backward(work, len(indices), loop.task.count(loop.examples, indices), 1.0, 0)
    loop.engine.step(1e-3, 1.0)
    return seen
