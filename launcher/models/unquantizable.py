"""The linear layers whose weight a model reads itself, which packed bytes would break."""

import dis
import inspect
from functools import cache
from itertools import pairwise

from torch import nn
from transformers import PreTrainedModel


def unquantizable(base: PreTrainedModel) -> set[nn.Module]:
    """Only narrow ones, such as Mamba's `dt_proj` and Gemma 3n's coefficients.

    Models read their wide ones too, but on paths that a run does not take: for a fused kernel, or
    to imitate tensor parallelism.
    """
    width = base.get_input_embeddings().weight.shape[1]
    found: set[nn.Module] = set()
    for parent in base.modules():
        kind: type = type(parent)
        for name, layer in parent.named_children():
            narrow = isinstance(layer, nn.Linear) and 4 * min(layer.weight.shape) < width
            if narrow and name in _read_by(kind):
                found.add(layer)
    return found


@cache
def _read_by(kind: type) -> set[str]:
    """Each `name` of a `name.weight` in its methods, unless they provide for quantization."""
    members = (one for own in kind.__mro__ if own is not nn.Module for one in vars(own).items())
    methods = (one for name, one in members if inspect.isfunction(one) and "init" not in name)
    codes = (inspect.unwrap(one).__code__ for one in methods)
    return {
        owner.argval
        for code in codes
        if "weight" in code.co_names and "_is_quantized" not in code.co_consts
        for owner, attribute in pairwise(dis.get_instructions(code))
        if owner.opname == attribute.opname == "LOAD_ATTR" and attribute.argval == "weight"
    }
