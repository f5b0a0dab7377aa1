"""Loading with plain transformers, and the check that it takes a merged folder of any size."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from launcher.artifacts import quantization
from launcher.compat.transformers import CHANGED, reading_with
from launcher.errors import InputError
from launcher.merging.inputs import MergeJob, some
from launcher.merging.placement import Placement
from launcher.merging.writing import Merged
from launcher.models.dequantizing import forget_quantization
from launcher.models.towers import plainly_loading

_SELDOM_STORED = {"pooler", "mask_token", "masked_spec_embed"}
"""Parts that only pre-training uses, and which released encoders therefore often lack."""


def load(
    job: MergeJob, placement: Placement, folder: Path | None, **options: Any
) -> tuple[Any, Any]:
    """The model in float32, and transformers' account of its keys."""
    kind = placement.kind if folder else type(placement.base.model)
    if hasattr(kind, "from_config"):
        options["trust_remote_code"] = job.trust_remote_code
    model, info = plainly_loading(kind).from_pretrained(
        folder,
        dtype=torch.float32,
        use_kernels=False,  # They are code, and would be fetched from the hub.
        output_loading_info=True,
        **options,
    )
    return model, info


def load_base(job: MergeJob, placement: Placement, config: Any, **options: Any) -> tuple[Any, Any]:
    """Like `load`. transformers itself dequantizes only some formats, and only even blocks."""
    if not quantization.stored_as(job.base.path):
        return load(job, placement, job.base.path, config=config, **options)
    forget_quantization(config)
    state = {key: tensor.read() for key, tensor in placement.base.stored.items()}
    return load(job, placement, None, config=config, state_dict=state, **options)


def check(job: MergeJob, placement: Placement, merged: Merged, folder: Path) -> None:
    """No value is read, so the files need only their headers yet, and memory does not matter."""
    refused = f"transformers would not load the merge into {job.base.name}"
    advice = "Mend the base's config.json or generation_config.json, or name another with --base."
    try:
        info = _account(job, placement, folder)
    except Exception as error:  # Configs and architectures fail in their own ways.
        cause = str(error).replace(str(folder), str(job.output)).strip().rstrip(".")
        raise InputError(f"{refused}: {cause}. {advice}") from None
    if misfits := sorted(info["mismatched_keys"]):
        name, stored, wanted = misfits[0]
        raise InputError(
            f"{refused}: {name} has the shape {list(stored)}, but config.json calls for "
            f"{list(wanted)}. {advice}"
        )
    # What the base has for other classes, such as a head, is passed on and may be left over.
    ours = placement.base.shapes.keys() | (merged.layout.keys() - placement.base.stored.keys())
    if homeless := sorted(ours & set(info["unexpected_keys"])):
        raise InputError(f"{refused}: config.json has no place for {some(homeless)}. {advice}")
    refuse_missing(job, placement, info["missing_keys"])


def _account(job: MergeJob, placement: Placement, folder: Path) -> Any:
    weightless = partial(
        load, job, placement, folder, device_map="meta", ignore_mismatched_sizes=True
    )
    # Whatever the device map says, a few conversions would be done on the CPU.
    with suppress(*CHANGED), reading_with(lambda stored, dtype: stored.to("meta", dtype)):
        return weightless()[1]
    return weightless()[1]


def refuse_missing(job: MergeJob, placement: Placement, missing: Iterable[str]) -> None:
    """transformers only warns of a missing tensor, and fills it at random."""
    unused = set() if placement.new_head else _SELDOM_STORED
    base = placement.base
    # A buffer that the base lacks too is computed, as it was for training.
    computed = {name for name, _ in base.model.named_buffers() if name not in base.keys}
    if needed := sorted(n for n in {*missing} - computed if unused.isdisjoint(n.split("."))):
        raise InputError(
            f"The merged model would lack {some(needed)}, which its config.json calls for and "
            f"transformers would fill at random. If {job.base.name} is incomplete, name a whole "
            "copy with --base. If they were new in training, add them to modules_to_save."
        )
