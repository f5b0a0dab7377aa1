"""PEFT's private API for reading a config's targets without adapting anything."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from peft import PeftConfig
    from torch import nn


def rewritten(adapter: PeftConfig, base: nn.Module) -> PeftConfig:
    """A copy in which, on some mixtures, names such as `up_proj` also stand for fused experts."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    adapter = copy.deepcopy(adapter)
    convert_peft_config_for_transformers(adapter, model=base, conversions=None)
    return adapter


def expanded(adapter: PeftConfig, base: nn.Module) -> PeftConfig:
    """A copy with the modules' whole names in place of `all-linear`."""
    from peft.tuners.tuners_utils import _maybe_include_all_linear_layers

    return _maybe_include_all_linear_layers(copy.deepcopy(adapter), base)


def refuses(adapter: PeftConfig, base: nn.Module, module: str) -> bool:
    """Whether PEFT would not put this adapter on that module, nor load one that is on it."""
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(adapter, base, module.rpartition(".")[2])
    except ValueError:
        return True
    return False
