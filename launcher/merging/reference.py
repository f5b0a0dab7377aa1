"""The whole model in plain transformers and PEFT, and the comparison of logits with it."""

from pathlib import Path

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from launcher.errors import InputError, RunError
from launcher.merging import loading, skeleton
from launcher.merging.inputs import MergeJob
from launcher.merging.needs import ALWAYS_COMPARED
from launcher.merging.placement import Placement
from launcher.merging.report import Logits
from launcher.merging.writing import Merged

TOLERANCE = 1e-4
"""Relative to the largest logit, if that is above 1."""


def why_not_compared(job: MergeJob, placement: Placement) -> str | None:
    model = placement.base.model
    if model.main_input_name != "input_ids":
        return "the model does not take text"
    if job.weighted and any(
        a.replaced or a.files.config.get("use_dora") or skeleton.trained_tokens(a.files)
        for a in placement.adapters
    ):
        return "PEFT cannot weight DoRA, saved modules or tokens"
    if model.num_parameters() > ALWAYS_COMPARED and not (
        job.options.compare or placement.why_not_streamed
    ):
        return "the model has over 1B parameters (--compare loads it whole)"
    return None


def with_adapters(job: MergeJob, placement: Placement) -> PeftModel:
    sizes = dict(placement.sizes)
    vocabulary = sizes.pop("vocab_size", None)
    config = skeleton.resized(placement.config, sizes)
    model, info = loading.load_base(job, placement, config, ignore_mismatched_sizes=bool(sizes))
    # A merge of the whole model would store the random values, and agree with itself on them.
    missing = (name for name in info["missing_keys"] if not placement.is_saved(name))
    loading.refuse_missing(job, placement, missing)
    if vocabulary:
        old = len(model.get_input_embeddings().weight)
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            for parameter in layer.parameters():
                parameter.data[old:] = parameter.data[:old].mean(0)
    names = ["default", *(f"other{n}" for n in range(1, len(job.adapters)))]
    for name, adapter in zip(names, job.adapters, strict=True):
        config = skeleton.peft_config(adapter)
        try:
            if name == "default":
                # Placing has found a home for every tensor already, unless it was left to PEFT.
                strict = "ignore" if placement.adapters else "error"
                model = PeftModel.from_pretrained(
                    model,
                    str(adapter.folder),
                    config=config,
                    torch_device="cpu",
                    strict_adapter_check=strict,
                )
            else:
                model.add_adapter(name, config)
                model.load_adapter(str(adapter.folder), name, torch_device="cpu")
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise InputError(
                f"PEFT cannot load {adapter.name} onto {job.base.name}: {error}"
            ) from None
        for layer in model.modules():
            if isinstance(layer, LoraLayer) and name in layer.scaling:
                layer.scaling[name] *= adapter.weight
    if len(names) > 1:
        model.base_model.set_adapter(names)
    return model.eval()


def sample(job: MergeJob, placement: Placement) -> dict[str, torch.Tensor]:
    """Random tokens, with the last rows of the embedding and those that were trained."""
    model = placement.base.model
    rows = len(model.get_input_embeddings().weight)
    ids = torch.randint(rows, (2, 16), generator=torch.Generator().manual_seed(0))
    special = [
        rows - 1,
        *(t for adapter in job.adapters for t in skeleton.trained_tokens(adapter)),
    ][:8]
    ids[0, 1 : 1 + len(special)] = torch.tensor(special)
    if model.config.is_encoder_decoder:
        # Their classifiers read the answer at the last end-of-sequence token.
        if isinstance(end := model.config.eos_token_id, int):
            ids = torch.cat([ids.masked_fill(ids == end, rows - 1), torch.full((2, 1), end)], 1)
        return {"input_ids": ids, "decoder_input_ids": ids}
    return {"input_ids": ids}


@torch.no_grad()
def logits(model: PreTrainedModel | PeftModel, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    """Or an encoder's hidden states. One row at a time, which needs no padding token."""
    rows = [{name: ids[n : n + 1] for name, ids in inputs.items()} for n in range(2)]
    return torch.cat([model(**row)[0] for row in rows])


def compare(
    job: MergeJob, placement: Placement, folder: Path, merged: Merged, expected: torch.Tensor
) -> Logits:
    """Load the output as a user would. Taking rounding back keeps the bound tight."""
    model, _ = loading.load(job, placement, folder)
    inputs = sample(job, placement)
    as_stored = difference = float((logits(model, inputs) - expected).abs().max())
    if narrow := {spec.dtype for spec in merged.layout.values()} & {torch.bfloat16, torch.float16}:
        step = max(torch.finfo(dtype).eps for dtype in narrow)
        for name, parameter in model.state_dict(keep_vars=True).items():
            exact = merged.exact(name) if parameter.is_floating_point() else None
            if exact is None:
                continue
            if not torch.allclose(parameter, exact, rtol=step, atol=1e-6):
                raise RunError(f"transformers loads {name} with other values than were merged.")
            parameter.data = exact
        difference = float((logits(model, inputs) - expected).abs().max())
    tolerance = TOLERANCE * max(1.0, float(expected.abs().max()))
    if not difference <= tolerance:
        raise RunError(
            f"The merged model's logits differ from those of base plus adapter by "
            f"{difference:.1e}, where {tolerance:.1e} is allowed. It was thrown away; serve this "
            "adapter unmerged."
        )
    return Logits(difference=difference, tolerance=tolerance, difference_as_stored=as_stored)
