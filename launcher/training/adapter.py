"""The adapter as files: what PEFT expects of them, and the checks before the result appears."""

import copy
import hashlib
import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import peft
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from launcher import atomic
from launcher.errors import RunError
from launcher.models.tensors import saved_tensors, trainable

WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class AdapterLayout:
    """What the adapter was before sharding hid its shapes and training changed its values."""

    config: peft.PeftConfig
    names: dict[str, str]
    """For each key of PEFT's file, the name of the trainable parameter."""
    constants: dict[str, Tensor]
    """What PEFT's file holds besides."""
    shapes: dict[str, tuple[int, ...]]
    first_values: dict[str, bytes]

    @classmethod
    def of(cls, model: peft.PeftModel, module: nn.Module) -> "AdapterLayout":
        """`module` holds the model, and gives the parameters the names that an engine knows."""
        tensors = saved_tensors(model)
        name_of: dict[Tensor, str] = {one: name for name, one in trainable(module).items()}
        names = {key: name_of[one] for key, one in tensors.items() if one in name_of}
        if lost := set(name_of.values()) - set(names.values()):
            raise RunError(f"PEFT would not save the trained {min(lost)}. Change the adapter.")
        config = copy.deepcopy(model.active_peft_config)
        config.inference_mode = True
        return cls(
            config,
            names,
            {key: one.detach().cpu().clone() for key, one in tensors.items() if key not in names},
            {key: tuple(one.shape) for key, one in tensors.items()},
            {key: _digest(tensors[key]) for key in names},
        )

    @property
    def keys(self) -> dict[str, str]:
        """One key for each trainable parameter."""
        return {name: key for key, name in self.names.items()}

    def write(self, folder: Path, weights: dict[str, Tensor]) -> None:
        """Make a PEFT folder of whole tensors, given by the parameters' names."""
        keys = self.keys
        tensors = {
            key: weights[name] if keys[name] == key else weights[name].clone()
            for key, name in self.names.items()
        }
        save_tensors(tensors | self.constants, folder / WEIGHTS)
        self.config.save_pretrained(str(folder))

    def verify(self, folder: Path) -> None:
        changed = False
        with safe_open(folder / WEIGHTS, "pt") as file:
            stored = set(file.keys())
            for key, shape in self.shapes.items():
                tensor = file.get_tensor(key) if key in stored else None
                if tensor is None or tuple(tensor.shape) != shape:
                    found = "is missing" if tensor is None else f"has shape {tuple(tensor.shape)}"
                    raise RunError(f"The adapter's {key} {found}; it should have shape {shape}.")
                if not tensor.isfinite().all():
                    raise RunError(f"The adapter's {key} is not finite. Lower train.learning_rate.")
                changed = changed or (
                    key in self.names and _digest(tensor) != self.first_values[key]
                )
        if not changed:
            raise RunError(
                "Training did not change the adapter. Check that the run is longer than its first "
                "warm-up step, and that adapter.target_modules names layers that text goes through."
            )


def publish(
    layout: AdapterLayout,
    checkpoint: Path,
    target: Path,
    tokenizer: Path,
    base: Path,
    stop_token_ids: Sequence[int],
) -> None:
    """Make a checkpoint the run's result, once it has been read back and checked."""
    for leftover in target.parent.glob(f".{target.name}{atomic.PARTIAL}"):
        shutil.rmtree(leftover)
    with atomic.new_folder(target) as folder:
        shutil.copytree(tokenizer, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
        for name in (WEIGHTS, CONFIG):
            shutil.copyfile(checkpoint / name, folder / name)
        text = json.dumps(_generation_config(base, stop_token_ids), indent=2)
        (folder / "generation_config.json").write_text(text + "\n", encoding="utf-8")
        layout.verify(folder)


def _generation_config(base: Path, stop_token_ids: Sequence[int]) -> dict[str, object]:
    """The base's, which also stops where the training data ends a turn."""
    if (base / "generation_config.json").exists():
        settings = json.loads((base / "generation_config.json").read_bytes())
    else:
        model = json.loads((base / "config.json").read_bytes())
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        settings = {key: model[key] for key in keys if model.get(key) is not None}
    # With this mark, transformers would take the ids from the model's config again.
    settings.pop("_from_model_config", None)
    stops = settings.get("eos_token_id")
    stops = [] if stops is None else stops if isinstance(stops, list) else [stops]
    if added := [token for token in stop_token_ids if token not in stops]:
        settings["eos_token_id"] = stops + added
    return dict(settings)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # A full disk shows only in the text.
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
        raise
    # safetensors makes its files private, whatever the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.detach().cpu().contiguous().numpy().data).digest()
