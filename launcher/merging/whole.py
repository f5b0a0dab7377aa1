"""The merge of what cannot stream: PEFT's `merge_and_unload`, with the model in memory."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file
from transformers import PreTrainedModel

from launcher.compat.transformers import CHANGED, convert_back
from launcher.errors import InputError
from launcher.merging.placement import Placement
from launcher.merging.skeleton import plain_name
from launcher.merging.tensors import Spec
from launcher.merging.writing import DtypeOf, Merged, Piece, Task


@torch.no_grad()
def plan(model: PeftModel, placement: Placement, dtype_of: DtypeOf, folder: Path) -> Merged:
    """`folder` may be used for files that are gone again on return."""
    base = placement.base
    before: dict[str, torch.Tensor] = {}
    for path, layer in model.named_modules():
        if isinstance(layer, BaseTunerLayer):
            # Merging in place would also change whatever shares the weight, such as a tied head.
            inner = layer.get_base_layer()
            for name, parameter in list(inner.named_parameters(recurse=False)):
                before.setdefault(plain_name(f"{path}.{name}"), parameter.data)
                setattr(inner, name, torch.nn.Parameter(parameter.clone(), requires_grad=False))
    try:
        plain = model.merge_and_unload(safe_merge=True)
    except (ValueError, NotImplementedError, AttributeError, RuntimeError) as error:
        raise InputError(f"PEFT cannot merge this adapter: {error}") from None
    state = plain.state_dict()
    tied = [(names[0], name) for name, names in base.ties.items() if name != names[0]]
    untied = any(not torch.allclose(state[first], state[name]) for first, name in tied)
    omitted = set() if untied else {name for _, name in tied}
    after = {name: tensor for name, tensor in state.items() if name not in omitted}
    try:
        after, before = convert_back(plain, after), convert_back(plain, before)
    except CHANGED:
        after, before = _as_saved(plain, after, folder), {}
    stored = {
        key: base.stored.get(key) or (base.source(key) if key in base.shapes else None)
        for key in after
    }

    layers = getattr(plain.config, "num_hidden_layers", None)
    changes = (
        {}
        if layers == getattr(base.model.config, "num_hidden_layers", None)
        else {"num_hidden_layers": layers}
    )

    def pieces(keys: Iterable[str]) -> Iterator[Piece]:
        for key in keys:
            values, old, source = after[key], before.get(key), stored[key]
            # Layers that PEFT repeated no longer lie where the base has them.
            if old is None and source and source.shape == values.shape and not changes:
                old = source.read().float()
            yield Piece(key, 0, values, old if values.is_floating_point() else None)

    layout = {}
    for key, values in after.items():
        source = stored[key]
        dtype = source.dtype if source else None if values.is_floating_point() else values.dtype
        layout[key] = Spec(dtype_of(key, dtype), tuple(values.shape))
    changing: list[Task] = [partial(pieces, [key]) for key in after if key in before]
    return Merged(layout, {}, [partial(pieces, after)], state.get, untied, changing, changes)


def _as_saved(
    model: PreTrainedModel, state: dict[str, torch.Tensor], folder: Path
) -> dict[str, torch.Tensor]:
    """Under the keys of the base's files, by the public way. The tensors outlive their files."""
    with TemporaryDirectory(dir=folder) as scratch:
        model.save_pretrained(scratch, state_dict=state)
        files = Path(scratch).glob("*.safetensors")
        return {key: tensor for file in files for key, tensor in load_file(file).items()}
