"""Really quantized checkpoints of the catalog's families, each with a dequantized twin.

The twins come from transformers' own dequantization, and never from the launcher's.
"""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from tests.families import catalog

_PROJECTION = re.compile(
    r"(proj(_with_mqa)?|\.w[123]|\.wq_[ab]|\.wo_b|\.wkv)\.weight$|experts\.\w+_proj$"
)
_TOWER = re.compile(r"vision|visual|projector")
_FP8_MAX = 448.0


def _rewrite(name, folder, text, convert, said):
    """`convert` gives a weight's stored tensors and its values, or None to leave it as it is."""
    twin = catalog.build(name, folder / "twin", **text)
    release = shutil.copytree(twin, folder / "release")
    stored, values = {}, {}
    for key, weight in load_file(twin / "model.safetensors").items():
        weight = weight.bfloat16() if weight.is_floating_point() else weight
        chosen = _PROJECTION.search(key) and not _TOWER.search(key) and convert(key, weight.float())
        parts, values[key] = chosen or ({key: weight}, weight)
        stored |= parts
    values = {k: one.float() if one.is_floating_point() else one for k, one in values.items()}
    for place, tensors in ((release, stored), (twin, values)):
        tensors = {key: one.contiguous() for key, one in tensors.items()}
        save_file(tensors, place / "model.safetensors", metadata={"format": "pt"})
    settings = json.loads((release / "config.json").read_text())
    settings |= {"dtype": "bfloat16", "quantization_config": said}
    (release / "config.json").write_text(json.dumps(settings))
    return release, twin


def _by_transformers(codes, scales):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def _in_blocks(weight, block, powers=False):
    """Codes, scales and values. transformers takes only whole blocks, so it gets padded ones."""
    *experts, rows, columns = weight.shape
    height, width = block[0] or rows, block[1] or columns
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    tiles = padded.view(*experts, -1, height, padded.shape[-1] // width, width)
    scales = tiles.abs().amax((-3, -1)) / _FP8_MAX
    scales = scales.log2().ceil().exp2() if powers else scales
    codes = (tiles / scales[..., None, :, None]).clamp(-_FP8_MAX, _FP8_MAX)
    codes = codes.view(padded.shape).to(torch.float8_e4m3fn)
    return (
        codes[..., :rows, :columns],
        scales,
        _by_transformers(codes, scales)[..., :rows, :columns],
    )


def fp8(name, folder, block=(16, 16), ue8m0=None, **text):
    """As DeepSeek-V3, Qwen3 and MiniMax-M2. `ue8m0` is the dtype of scales that are powers of 2."""

    def convert(key, weight):
        codes, scales, values = _in_blocks(weight, block, powers=bool(ue8m0))
        if ue8m0:
            scales = scales.to(torch.float8_e8m0fnu).view(ue8m0)
        return {key: codes, f"{key}_scale_inv": scales}, values

    said = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return _rewrite(name, folder, text, convert, said | ({"scale_fmt": "ue8m0"} if ue8m0 else {}))


def fp8_per_tensor(name, folder, **text):
    """As Ministral 3 and Mistral Small 4."""

    def convert(key, weight):
        codes, scales, values = _in_blocks(weight, (None, None))
        activations = key.removesuffix("weight") + "_" * (weight.ndim == 3) + "activation_scale"
        scales = scales if weight.ndim == 3 else scales.reshape(())
        return {key: codes, f"{key}_scale_inv": scales, activations: torch.ones(())}, values

    said = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    return _rewrite(name, folder, text, convert, said)


def fp8_per_channel(name, folder, **text):
    """In compressed-tensors' layout, as GLM-4.5."""

    def convert(key, weight):
        codes, scales, values = _in_blocks(weight, (1, None))
        return {key: codes, f"{key}_scale": scales}, values

    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "block_structure": None}
    said = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    said["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return _rewrite(name, folder, text, convert, said)


def _fp4(weight, group):
    """Pairs of codes, and an exponent for each group of a row."""
    groups = weight.unflatten(-1, (-1, group))
    exponents = (groups.abs().amax(-1) / 6).log2().ceil()
    scaled = groups / exponents.exp2()[..., None]
    steps = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = (scaled.abs()[..., None] - steps).abs().argmin(-1) + 8 * (scaled < 0)
    pairs = codes[..., ::2] + 16 * codes[..., 1::2]
    return pairs.to(torch.uint8), (exponents + 127).to(torch.uint8)


def fp8_with_fp4_experts(name, folder, **text):
    """As DeepSeek-V4."""

    def convert(key, weight):
        codes, scales, values = _in_blocks(weight, (16, 16), powers=True)
        if ".experts." in key:
            pairs, exponents = _fp4(weight, 8)
            codes, scales = pairs.flatten(-2).view(torch.int8), exponents.view(torch.float8_e8m0fnu)
            values = _by_transformers(codes, scales)
        return {
            key: codes,
            key.removesuffix("weight") + "scale": scales.to(torch.float8_e8m0fnu),
        }, values

    said = {"quant_method": "fp8", "weight_block_size": [16, 16], "scale_fmt": "ue8m0"}
    return _rewrite(name, folder, text, convert, said)


def mxfp4(name, folder, **text):
    """As gpt-oss, whose groups of 32 need sizes that 32 divides."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def convert(key, weight):
        if weight.ndim == 3:
            blocks, scales = _fp4(weight.transpose(1, 2), 32)
            values = convert_moe_packed_tensors(blocks.contiguous(), scales, dtype=torch.float32)
            return {f"{key}_blocks": blocks, f"{key}_scales": scales}, values

    said = {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"],
    }
    return _rewrite(name, folder, {"intermediate_size": 64} | text, convert, said)


def bitsandbytes(name, folder, kind="nf4", options=None, **text):
    """Quantized and saved by transformers. `options` are those of BitsAndBytesConfig."""
    from transformers import BitsAndBytesConfig
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight
    from transformers.pytorch_utils import Conv1D

    from launcher.compat.bitsandbytes import import_offline

    import_offline()
    twin = catalog.build(name, folder / "twin", **text)
    release = shutil.copytree(twin, folder / "release")
    settings = {"load_in_8bit": True}
    if kind != "int8":
        settings = {"load_in_4bit": True, "bnb_4bit_quant_type": kind}
        settings["bnb_4bit_use_double_quant"] = kind == "nf4"
    quantization = BitsAndBytesConfig(**settings | (options or {}))
    model = catalog.released(twin, quantization_config=quantization, device_map="cpu")
    model.save_pretrained(release)
    plain = catalog.released(twin)
    for path, layer in model.named_modules():
        if type(layer).__module__.startswith("bitsandbytes"):
            values = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
            own = plain.get_submodule(path)
            own.weight.data = (values.T if isinstance(own, Conv1D) else values).float().contiguous()
    plain.save_pretrained(twin)
    return release, twin


RELEASES = {
    "gpt-oss, MXFP4": partial(mxfp4, "gpt-oss"),
    "Qwen3, FP8": partial(fp8, "Qwen3"),
    "Qwen3-MoE, FP8": partial(fp8, "Qwen3-MoE"),
    "DeepSeek-V3, FP8": partial(fp8, "DeepSeek-V3"),
    "DeepSeek-V3.2, FP8 with ue8m0": partial(fp8, "DeepSeek-V3.2", ue8m0=torch.float8_e8m0fnu),
    "DeepSeek-V4, FP8 with FP4 experts": partial(fp8_with_fp4_experts, "DeepSeek-V4"),
    "MiniMax-M2, FP8 with ue8m0": partial(fp8, "MiniMax-M2", ue8m0=torch.uint8),
    "Qwen3-VL-MoE, FP8": partial(fp8, "Qwen3-VL-MoE"),
    "Ministral 3, FP8 per tensor": partial(fp8_per_tensor, "Ministral 3"),
    "Mistral Small 4, FP8 per tensor": partial(fp8_per_tensor, "Mistral Small 4"),
    "GLM-4.5, FP8 per channel": partial(fp8_per_channel, "GLM-4.5"),
    "Llama 3, nf4": partial(bitsandbytes, "Llama 3"),
    "Qwen2.5, fp4": partial(bitsandbytes, "Qwen2.5", kind="fp4"),
    "Llama 3, int8": partial(bitsandbytes, "Llama 3", kind="int8"),
}
"""Each takes a folder, and returns the release and its float32 twin, which lie in that."""
