"""The user's own kernels: functions from a module to a forward for it, or to None."""

from functools import partial

from torch import nn

from launcher.config.kernels import KEY
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.models.kernels.kernel import Kernel
from launcher.models.kernels.table import Offer
from launcher.plugins import Plugin


def users_kernels(config: Config) -> dict[str, Offer]:
    """By their entries in `engine.kernels`."""
    return {
        config.references[key]: partial(_offer, key, one, one.function(key, "module"))
        for key, one in config.plugins.items()
        if key.startswith(KEY)
    }


def _offer(key: str, plugin: Plugin, function: Offer, module: nn.Module) -> Kernel | None:
    with plugin.running(key):
        forward: object = function(module)
    if forward is None:
        return None
    if isinstance(forward, nn.Module) or not callable(forward):
        problem = "must return None, or a function like `def forward(module, hidden):`."
        raise InputError(plugin.says(key, problem))
    name = f"{plugin.modules[plugin.module].path.name}:{plugin.name}"
    return Kernel(name, lambda other: function(other) is not None, forward, any_arguments=True)
