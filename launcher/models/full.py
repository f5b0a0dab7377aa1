"""A model without an adapter, all of whose weights are trained."""

from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel

from launcher.artifacts.kinds import Kind
from launcher.models import purpose
from launcher.models.tokens import make_room, require_outputs
from launcher.models.towers import loose_parameters


class Full(nn.Module):
    """Stands where PEFT's wrapper otherwise does."""

    def __init__(self, base: PreTrainedModel, kind: Kind, new_token_ids: Sequence[int]) -> None:
        super().__init__()
        self.base = base
        require_outputs(base, new_token_ids)
        make_room(base, new_token_ids)
        if kind == "FEATURE_EXTRACTION":  # Nothing uses these, so they could only decay.
            for name in purpose.expendable(base, kind):
                base.get_submodule(name).requires_grad_(False)
        for parameter in loose_parameters(base):
            parameter.requires_grad_(False)
        purpose.freeze_offset(base, kind)

    def get_base_model(self) -> PreTrainedModel:
        return self.base


def is_full(module: nn.Module) -> bool:
    return any(isinstance(part, Full) for part in module.modules())
