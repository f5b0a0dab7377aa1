"""An adapter's tensors: as parameters of the live model, and under the keys of PEFT's files."""

import peft
import torch
from torch import Tensor, nn

from launcher.errors import InputError
from launcher.runs.plan import PinnedModel


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: one for name, one in model.named_parameters() if one.requires_grad}


def saved_tensors(model: peft.PeftModel) -> dict[str, Tensor]:
    """The model's own tensors, by their keys in a file. Tied ones stand under several keys."""
    # With "auto", PEFT would ask the hub, and add whole frozen embeddings.
    tensors: dict[str, Tensor] = peft.get_peft_model_state_dict(
        model, model.state_dict(keep_vars=True), save_embedding_layers=False
    )
    return tensors


def load_adapter(model: peft.PeftModel, source: PinnedModel) -> None:
    """Give an unsharded model the values of `adapter.init_from`, all of them or none."""
    where = f"adapter.init_from: {source.name}"
    stored = peft.load_peft_weights(str(source.path), device="cpu")
    own, everything = saved_tensors(model), model.state_dict()
    # PEFT saves whole embeddings beside some adapters, though they were not trained.
    for key in (stored.keys() & everything.keys()) - own.keys():
        if not torch.equal(stored.pop(key).to(everything[key]), everything[key]):
            raise InputError(
                f"{where} replaces the base's {key}. Merge it, and train on the merged model."
            )
    new_rows = {key: one for key, one in own.items() if key.endswith("trainable_tokens_delta")}
    try:
        report = peft.set_peft_model_state_dict(model, new_rows | stored)
    except (KeyError, RuntimeError) as error:
        raise InputError(f"{where} does not fit this model: {error}") from error
    missing = set(report.missing_keys) & trainable(model).keys()
    if misfits := sorted({*missing, *report.unexpected_keys}):
        raise InputError(
            f"{where} does not fit this model: {len(misfits)} tensors, such as {misfits[0]}, "
            "are only in one of the two. Was it trained on another base?"
        )
