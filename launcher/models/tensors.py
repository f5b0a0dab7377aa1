"""An adapter's tensors: as parameters of the live model, and under the keys of PEFT's files."""

import peft
from torch import Tensor, nn


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: one for name, one in model.named_parameters() if one.requires_grad}


def saved_tensors(model: peft.PeftModel) -> dict[str, Tensor]:
    """The model's own tensors, by their keys in a file. Tied ones stand under several keys."""
    state = model.state_dict(keep_vars=True)
    # With "auto", PEFT would ask the hub, and add whole frozen embeddings.
    tensors: dict[str, Tensor] = peft.get_peft_model_state_dict(
        model, state, save_embedding_layers=False
    )
    return tensors | {key: state[key] for key in getattr(model, "frozen_keys", ())}


def also_save(model: peft.PeftModel, keys: list[str]) -> None:
    """Make frozen tensors part of the adapter, because the base's files hold other values."""
    model.frozen_keys = keys


def carried(model: peft.PeftModel) -> dict[str, Tensor]:
    """What the adapter that training started from holds for the towers. It is saved unchanged."""
    return getattr(model, "tower_tensors", {})


def carry(model: peft.PeftModel, tensors: dict[str, Tensor]) -> None:
    model.tower_tensors = tensors
