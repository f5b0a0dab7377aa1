"""The adapter as files: what PEFT expects of them, and the checks before the result appears."""

import copy
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import peft
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from launcher.artifacts.card import Card
from launcher.engines.engine import MOMENTS, Part, Source
from launcher.errors import RunError
from launcher.migrations.text_only import Renaming
from launcher.models import released
from launcher.models.stored import signature
from launcher.models.tensors import carried, saved_tensors, trainable
from launcher.runs.rounds import ROUND_RECORD, RoundRecord, lineage, read
from launcher.training.checkpoint_files import sha256
from launcher.training.result import new_result, write_generation_config
from launcher.training.verification import Mismatch, checksum, written

WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"
PICKLED = "adapter_model.bin"
OPTIMIZER = "optimizer.safetensors"


@dataclass(frozen=True)
class AdapterFormat:
    """What the adapter was before sharding hid its shapes and training changed its values."""

    required: ClassVar = (CONFIG, WEIGHTS, OPTIMIZER)

    config: peft.PeftConfig
    names: dict[str, str]
    """For each key of PEFT's file, the name of the trainable parameter."""
    constants: dict[str, Tensor]
    """What PEFT's file holds besides."""
    shapes: dict[str, tuple[int, ...]]
    initial_checksums: dict[str, int]
    save_bin: bool
    renaming: Renaming
    asked: dict[str, Any]
    """The run's own PEFT options. The config may name the same modules in other words."""

    @classmethod
    def of(
        cls,
        model: peft.PeftModel,
        module: nn.Module,
        save_bin: bool = False,
        asked: dict[str, Any] | None = None,
    ) -> "AdapterFormat":
        """`module` holds the model, and gives the parameters the names that an engine knows."""
        tensors, base = saved_tensors(model) | carried(model), model.get_base_model()
        name_of: dict[Tensor, str] = {one: name for name, one in trainable(module).items()}
        names = {key: name_of[one] for key, one in tensors.items() if one in name_of}
        if lost := set(name_of.values()) - set(names.values()):
            raise RunError(f"PEFT would not save the trained {min(lost)}. Change the adapter.")
        config = copy.deepcopy(model.active_peft_config)
        config.inference_mode = True
        if not carried(model):
            released.spare_towers(config, base)
        return cls(
            config,
            names,
            {key: one.detach().cpu().clone() for key, one in tensors.items() if key not in names},
            {key: tuple(one.shape) for key, one in tensors.items()},
            {key: checksum(tensors[key]) for key in names},
            save_bin,
            released.renaming(base),
            asked or {},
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
        save_weights(tensors | self.constants, folder / WEIGHTS)
        self.config.save_pretrained(str(folder))

    def save(self, folder: Path, gathered: Iterable[tuple[str, Part, Tensor]]) -> None:
        """Make a PEFT folder with AdamW's moments."""
        whole = {(name, part): tensor for name, part, tensor in gathered}
        keys = self.keys
        self.write(folder, {name: whole[name, "weight"] for name in keys})
        moments = {keys[n]: torch.stack([whole.pop((n, m)) for m in MOMENTS]) for n in keys}
        save_tensors(moments, folder / OPTIMIZER)

    @contextmanager
    def opened(self, folder: Path) -> Iterator[Source]:
        with (
            safe_open(folder / WEIGHTS, "pt") as weights,
            safe_open(folder / OPTIMIZER, "pt") as moments,
        ):
            stored = self._stored_keys(folder, weights)
            keys = {name: stored[key] for name, key in self.keys.items()}

            def source(name: str, part: Part) -> Tensor:
                if part == "weight":
                    return weights.get_tensor(keys[name])
                return moments.get_tensor(keys[name])[MOMENTS.index(part)]

            yield source

    def read(self, folder: Path) -> dict[str, Tensor]:
        """The tensors of a checkpoint or a round, as they would be written today."""
        with safe_open(folder / WEIGHTS, "pt") as file:
            stored = self._stored_keys(folder, file)
            return {key: file.get_tensor(stored[key]) for key in self.names} | {
                key: one.clone() for key, one in self.constants.items()
            }

    def _stored_keys(self, folder: Path, file: Any) -> dict[str, str]:
        """An earlier release may have used other names, and adapted modules that never learn."""
        stored = self.renaming.keys(file.keys())
        began_at_zero = getattr(self.config, "init_lora_weights", None) in (True, "gaussian")
        spare = stored.keys() - self.shapes.keys() if began_at_zero else ()
        lost = [key for key in spare if ".lora_B." in key and file.get_tensor(stored[key]).any()]
        if odd := [*lost, *(self.names.keys() - stored.keys())]:
            raise RunError(
                f"{folder} and this run's adapter differ in {min(odd)}. Finish the run with the "
                "versions that began it, or start anew with --restart."
            )
        return stored

    def publish(
        self,
        checkpoint: Path,
        digest: str,
        target: Path,
        tokenizer: Path,
        card: Card,
        stop_token_ids: Sequence[int],
    ) -> None:
        """Make a checkpoint the run's result. `digest` is the SHA-256 of its verified weights."""
        base, config = card.base.path, copy.copy(self.config)
        if card.found_as:
            config.base_model_name_or_path, config.revision = card.found_as
        about = {"base": signature(base) or "", "asked": json.dumps(self.asked, default=str)}
        with new_result(target, tokenizer, card, **about) as folder:
            shutil.copyfile(checkpoint / WEIGHTS, folder / WEIGHTS)
            if sha256(folder / WEIGHTS) != digest:
                raise Mismatch(f"the copy of {checkpoint / WEIGHTS} does not match its checksum")
            with safe_open(checkpoint / WEIGHTS, "pt") as file:
                if set(file.keys()) != self.shapes.keys():  # An earlier release wrote it.
                    save_weights(self.read(checkpoint), folder / WEIGHTS)
            config.save_pretrained(str(folder))
            if self.config.task_type == "CAUSAL_LM":
                write_generation_config(folder, base, stop_token_ids)
            self.verify(folder)
            if self.save_bin:
                pickle_adapter(folder, folder / PICKLED)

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
                    key in self.names and checksum(tensor) != self.initial_checksums[key]
                )
        if not changed:
            raise RunError(
                "Training did not change the adapter. Check that the run is longer than its first "
                "warm-up step, and that adapter.target_modules names layers that text goes through."
            )


def restore_frozen(model: peft.PeftModel, first_round: Path, saved_step: int) -> None:
    """A frozen random factor is drawn anew in each attempt, and must be the one of the first.

    The draws differ if an earlier release began the run, and adapted a tower before them.
    """
    record, path = read(first_round.with_name(ROUND_RECORD), RoundRecord), first_round / WEIGHTS
    if not (saved_step and record and path.is_file()):
        return
    if lineage(record.parent, sha256(path)) != record.lineage:  # All rounds are trained anew.
        return
    with safe_open(path, "pt") as file:
        stored = released.renaming(model.get_base_model()).keys(file.keys())
        for key, tensor in saved_tensors(model).items():
            if ".lora_" in key and key in stored and not tensor.requires_grad:
                tensor.data.copy_(file.get_tensor(stored[key]))


def pickle_adapter(folder: Path, target: Path) -> None:
    tensors = {key: one.clone() for key, one in load_file(folder / WEIGHTS).items()}
    target.parent.mkdir(exist_ok=True)
    with target.open("wb") as file:
        try:
            torch.save(tensors, file)
        except RuntimeError as error:  # torch trips over a full disk while it closes the archive.
            raise error.__context__ or error from None
    found = torch.load(target, weights_only=True)
    if found.keys() != tensors.keys() or not all(found[key].equal(tensors[key]) for key in found):
        raise RunError(f"{target.name} was read back with other values than were written.")


def save_weights(tensors: dict[str, Tensor], path: Path) -> None:
    """Save them, and read them back."""
    with written(tensors, lambda: safe_open(path, "pt").get_tensor):
        save_tensors(tensors, path)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # A full disk shows only in the text.
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
        raise
    # safetensors makes its files private, whatever the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)
