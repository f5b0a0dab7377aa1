"""JoinedSequences as a padded batch with a mask and segment ids, as classifiers take them."""

import inspect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from launcher.data.cache import Part
from launcher.models import dropout
from launcher.models.batcher import pad_token
from launcher.models.transfer import on_device


def filler(model: nn.Module) -> Part:
    """For a rank that has nothing to do."""
    return Part(np.full(2, int(pad_token(model) == 0)), np.zeros(2, np.bool_))


def has_segments(model: nn.Module) -> bool:
    """Decoders that take segment ids would add a token's embedding for them."""
    known = "token_type_ids" in inspect.signature(model.forward).parameters
    return known and bool(getattr(model.config, "type_vocab_size", 0))


def padded(parts: Sequence[Part], model: nn.Module, device: torch.device) -> dict[str, Tensor]:
    """On the right, so that each token has the position that it would have alone."""
    lengths = np.array([len(part.ids) for part in parts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids, segments = np.full(mask.shape, pad_token(model)), np.zeros(mask.shape)
    ids[mask] = np.concatenate([part.ids for part in parts])
    segments[mask] = np.concatenate([part.mask for part in parts])
    inputs = {"input_ids": ids, "attention_mask": mask}
    if has_segments(model):
        inputs["token_type_ids"] = segments
    return {name: on_device(one, device) for name, one in inputs.items()}


def padded_keys(parts: Sequence[Part], device: torch.device) -> Tensor:
    """Dropout's, for the tokens of `padded`."""
    lengths = np.array([len(part.ids) for part in parts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    keys = np.ones(mask.shape, np.int32)
    keys[mask] = dropout.token_keys([part.ids for part in parts], causal=False)
    return on_device(torch.from_numpy(keys), device)
