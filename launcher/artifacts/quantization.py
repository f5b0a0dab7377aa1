"""Checkpoints that are stored quantized: their format, and which tensors make up each weight.

Everything here comes from config.json and the files' headers, without torch.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from launcher.artifacts.files import read_settings, weight_files, whole_weights
from launcher.artifacts.header import TensorEntry, entries
from launcher.artifacts.pinned import PinnedModel
from launcher.artifacts.settings import Settings, of_text
from launcher.config.schema import Config
from launcher.errors import BadFileError

Held = Literal["nf4", "fp4", "int8"]
BITSANDBYTES: tuple[Held, ...] = ("nf4", "fp4", "int8")
DEQUANTIZED = ("fp8", "mxfp4")
"""These formats are trained in 16 bits."""
KEYS = ("quantization_config", "expert_dtype")
"""What a config says only of quantized weights."""

_FOR_ACTIVATIONS = re.compile(r"[._](activation_scale|input_scale(_ub)?|qscale_act)$|\.[kv]_scale$")
_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")


@dataclass(frozen=True)
class Quantized:
    """One of the model's tensors."""

    encoding: Literal["scaled", "mxfp4", "4bit", "int8"]
    """`scaled` is FP8, or pairs of FP4, with a scale for each block."""
    shape: tuple[int, ...]
    parts: dict[str, str]
    """The stored keys, by their role. All have `codes` and `scales`."""
    block: tuple[int, int] = (1, 1)
    state: dict[str, Any] = field(default_factory=dict)
    """What bitsandbytes notes of a 4-bit tensor."""


@dataclass(frozen=True)
class Layout:
    quantized: dict[str, Quantized]
    """By the key that an unquantized checkpoint would have."""
    plain: dict[str, TensorEntry]
    """The tensors that are stored as they are."""


def stored_as(folder: Path) -> str | None:
    """One of `BITSANDBYTES` or `DEQUANTIZED`, another method's name, or None for plain weights."""
    if not (said := _settings(folder)):
        return None
    method = str(said.get("quant_method") or "")
    if method in ("", "bitsandbytes") and said.get("load_in_4bit"):
        return str(said.get("bnb_4bit_quant_type", "fp4"))
    if method in ("", "bitsandbytes") and said.get("load_in_8bit"):
        return "int8"
    if method == "compressed-tensors" and said.get("format") == "float-quantized":
        return "fp8"
    return "fp8" if method in ("fbgemm_fp8", "mxfp8") else method or "an unnamed format"


def held(config: Config, model: PinnedModel) -> Held | None:
    """How a run keeps its base's linear layers in memory. A bitsandbytes base keeps its own way."""
    stored = stored_as(model.path)
    return next((kind for kind in BITSANDBYTES if kind == stored), config.model.quantize)


def strip(settings: Settings) -> None:
    """Make a config.json that of the dequantized model."""
    for part in [settings, *(one for one in settings.values() if isinstance(one, dict))]:
        for key in KEYS:
            part.pop(key, None)


def why_unreadable(model: PinnedModel) -> str | None:
    """What keeps a quantized checkpoint from being trained or merged into."""
    kind = stored_as(model.path)
    if kind and kind not in (*BITSANDBYTES, *DEQUANTIZED):
        return (
            f"{model.name} is stored quantized ({kind}), and only FP8, MXFP4 and bitsandbytes "
            "checkpoints can be read"
        )
    try:
        found = layout(model.path) if _has_weights(model.path) else None
    except BadFileError as error:
        return f"{model.name} cannot be dequantized: {error}".rstrip(".")
    if kind in BITSANDBYTES and found and not found.quantized:
        return f"{model.name} holds no {kind} weights, though its config.json says so"
    # transformers has other modules for these experts than for the unquantized ones.
    family = str(read_settings(model.path).get("model_type"))
    if kind and family.startswith("llama4") and _settings(model.path).get("quant_method") != "fp8":
        return (
            f"{model.name} is stored quantized ({kind}), with experts laid out unlike the model's"
        )
    return None


def original(model: PinnedModel) -> str:
    """Words for the model that a quantized one was made from."""
    card = model.path / "README.md"
    text = card.read_text("utf-8", errors="replace") if card.is_file() else ""
    if named := re.search(r"""^base_model:[\s\-\["']*([\w.-]+/[\w.-]+)""", text, re.MULTILINE):
        return f"{named[1]}, which its model card gives as its base_model"
    return "the unquantized model that it was made from (see base_model in its model card)"


def layout(folder: Path) -> Layout | None:
    """None for a plain checkpoint. Raises BadFileError for a weight that cannot be decoded."""
    kind, files = stored_as(folder), weight_files(folder)
    if files[0].suffix != ".safetensors":
        if kind:
            raise BadFileError(f"{files[0]} is quantized, but is no safetensors file.")
        return None
    headers = {path: entries(path) for path in files}
    stored = {key: entry for header in headers.values() for key, entry in header.items()}
    quantized: dict[str, Quantized] = {}
    if kind in BITSANDBYTES:
        quantized = dict(_of_bitsandbytes(headers, stored))
    elif kind:
        quantized = dict(_of_floats(stored, _blocks(_settings(folder))))
    used = {key for one in quantized.values() for key in one.parts.values()}
    if lacking := used - stored.keys():
        raise BadFileError(f"{folder} lacks the tensor {min(lacking)}.")
    plain = {key: entry for key, entry in stored.items() if key not in used}
    if bare := [key for key, entry in plain.items() if entry.dtype.startswith(("F8", "F4"))]:
        cause = "it has no scales" if kind else "config.json has no quantization_config"
        raise BadFileError(f"{bare[0]} in {folder} is {plain[bare[0]].dtype}, but {cause}.")
    kept = {key: entry for key, entry in plain.items() if not _FOR_ACTIVATIONS.search(key)}
    return Layout(quantized, kept) if kind else None


def _has_weights(folder: Path) -> bool:
    """A hub model's are downloaded last."""
    try:
        return bool(whole_weights(folder, adapter=False))
    except ValueError:
        return False


def _settings(folder: Path) -> Settings:
    settings = read_settings(folder)
    said = settings.get("quantization_config") or of_text(settings).get("quantization_config")
    return said if isinstance(said, dict) else {}


def _blocks(said: Settings) -> list[list[int]]:
    groups = (said.get("config_groups") or {}).values()
    named = [(group.get("weights") or {}).get("block_structure") for group in groups]
    # transformers takes this size where the config has no such key.
    named.append(said.get("weight_block_size", [128, 128]))
    return [block for block in named if isinstance(block, list) and len(block) == 2]


def _of_floats(
    stored: dict[str, TensorEntry], blocks: list[list[int]]
) -> Iterator[tuple[str, Quantized]]:
    for key, entry in stored.items():
        if key.endswith("_blocks") and entry.dtype == "U8" and len(entry.shape) == 4:
            name, (experts, outputs, groups, width) = key.removesuffix("_blocks"), entry.shape
            parts = {"codes": key, "scales": f"{name}_scales"}
            yield name, Quantized("mxfp4", (experts, groups * width * 2, outputs), parts)
            continue
        names = [f"{key}_scale_inv"]
        if entry.dtype.startswith("F8") or entry.dtype == "I8":
            module = key.removesuffix(".weight")
            names += [f"{key}_scale", f"{module}.scale", f"{module}.qscale_weight"]
        scales = next((name for name in names if name in stored), None)
        if scales and len(entry.shape) > 1:
            pairs = entry.dtype in ("I8", "U8")
            shape = (*entry.shape[:-1], entry.shape[-1] * (2 if pairs else 1))
            block = _block(key, shape, stored[scales].shape, blocks)
            yield key, Quantized("scaled", shape, {"codes": key, "scales": scales}, block)


def _block(
    key: str, shape: tuple[int, ...], scales: tuple[int, ...], named: list[list[int]]
) -> tuple[int, int]:
    """The config's size comes first: a short last block may leave a grid that divides evenly."""
    *experts, rows, columns = shape
    if math.prod(scales) == 1 or math.prod(scales) == scales[0] == math.prod(experts):
        return rows, columns
    grid = (*scales, 1) if scales == shape[:-1] else scales
    if len(grid) == len(shape) and list(grid[:-2]) == experts:
        for height, width in named:
            if grid[-2:] == (-(-rows // height), -(-columns // width)):
                return height, width
        if not (rows % grid[-2] or columns % grid[-1]):
            return rows // grid[-2], columns // grid[-1]
    raise BadFileError(
        f"{key} has the shape {list(shape)}, which {list(scales)} scales do not fit."
    )


def _of_bitsandbytes(
    headers: dict[Path, dict[str, TensorEntry]], stored: dict[str, TensorEntry]
) -> Iterator[tuple[str, Quantized]]:
    for path, header in headers.items():
        for key, entry in header.items():
            if found := _STATE.fullmatch(key):
                name, state = found[1], _state(path, entry)
                roles = ["quant_map"]
                roles += ["nested_absmax", "nested_quant_map"] * ("nested_offset" in state)
                parts = {role: f"{name}.{role}" for role in roles}
                parts |= {"codes": name, "scales": f"{name}.absmax", "state": key}
                yield name, Quantized("4bit", tuple(state["shape"]), parts, state=state)
            elif entry.dtype == "I8" and key.endswith(".weight"):
                parts = {"codes": key, "scales": key.removesuffix("weight") + "SCB"}
                parts |= {"format": f"{key}_format"} if f"{key}_format" in stored else {}
                yield key, Quantized("int8", entry.shape, parts)


def _state(path: Path, entry: TensorEntry) -> dict[str, Any]:
    with path.open("rb") as file:
        file.seek(entry.offset)
        try:
            return dict(json.loads(file.read(entry.size)))
        except (ValueError, TypeError):
            raise BadFileError(f"{path} is damaged. Copy or download it again.") from None
