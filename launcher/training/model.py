"""All of a model's weights as files. They are written and read one tensor at a time.

A checkpoint is float32, under the live model's names. The result has the dtype that the run
computed in, and the names of the base's own files. Only the result has a multimodal base's towers.
"""

import copy
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from launcher import events
from launcher.artifacts import quantization
from launcher.artifacts.card import Card
from launcher.artifacts.files import read_settings, weight_files
from launcher.artifacts.settings import set_dtype, set_pad_token, set_vocabulary
from launcher.compat.transformers import (
    CHANGED,
    conversions,
    convert_back,
    match_keys,
    set_conversions,
)
from launcher.config.merge import MergeConfig
from launcher.engines.engine import MOMENTS, Part, Source
from launcher.errors import RunError
from launcher.merging.known import untrained_files
from launcher.merging.tensors import Spec, Stored, create_weights, open_base, open_weights
from launcher.migrations.text_only import Renaming
from launcher.models import released
from launcher.models.full import Full
from launcher.models.tensors import trainable
from launcher.models.towers import is_inside, is_stored_in, plainly_loading, towers
from launcher.models.weights import Weights, load_lazily, unmap
from launcher.training.result import new_result, write_generation_config
from launcher.training.verification import written

CONFIG = "config.json"
SHARD_BYTES = 5 * 1024**3
_SAMPLE = 4096
"""So many of each tensor's initial values are remembered, to tell that training changed them."""


@dataclass(frozen=True)
class ModelFormat:
    """What the model was before sharding hid its shapes and training changed its values."""

    required: ClassVar = (CONFIG,)

    kind: type[PreTrainedModel]
    architecture: PreTrainedConfig
    conversions: Any
    """How transformers renamed and fused the base's tensors."""
    settings: dict[str, Any]
    """The base's config.json, with the least changes."""
    dtype: torch.dtype
    keys: dict[str, str]
    """For each trainable parameter, the model's own name for it."""
    constants: dict[str, Tensor]
    specs: dict[str, Spec]
    """Of all tensors, with the result's dtypes. Tied ones stand once."""
    samples: dict[str, Tensor]
    towers: tuple[str, ...]
    renaming: Renaming

    @classmethod
    def of(cls, model: Full, module: nn.Module, weights: Weights, files: Path) -> "ModelFormat":
        """`module` holds the model, and gives the parameters the names that an engine knows."""
        base = model.get_base_model()
        key_of: dict[Tensor, str] = {}
        for key, tensor in base.state_dict(keep_vars=True).items():
            if tensor not in key_of or key_of[tensor] in base.all_tied_weights_keys:
                key_of[tensor] = key
        specs, constants, samples = {}, {}, {}
        for tensor, key in key_of.items():
            cast = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
            dtype = weights.dtypes.get(tensor, weights.dtype) if cast else tensor.dtype
            specs[key] = Spec(dtype, tuple(tensor.shape))
            if not tensor.requires_grad:
                constants[key] = weights.value(tensor).to(dtype, copy=True)
            elif tensor not in weights.fusions:
                samples[key] = tensor.data.flatten()[:_SAMPLE].to(dtype, copy=True)
        return cls(
            kind=type(base),
            architecture=copy.deepcopy(base.config),
            conversions=conversions(base),
            settings=_settings(base, files),
            dtype=weights.dtype,
            keys={name: key_of[one] for name, one in trainable(module).items()},
            constants=constants,
            specs=specs,
            samples=samples,
            towers=tuple(towers(base)),
            renaming=released.renaming(base),
        )

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: spec.shape for key, spec in self.specs.items()}

    def save(self, folder: Path, gathered: Iterable[tuple[str, Part, Tensor]]) -> None:
        """Make a model folder, with a folder like it for each of AdamW's moments."""
        trained = {key: Spec(torch.float32, self.specs[key].shape) for key in self.keys.values()}
        files = {moment: _create(folder / moment, trained) for moment in MOMENTS}
        files["weight"] = _create(folder, self.specs | trained)
        for name, part, tensor in gathered:
            files[part][self.keys[name]].write(0, tensor)
        with written(self.constants, lambda: lambda key: files["weight"][key].read()):
            for key, tensor in self.constants.items():
                files["weight"][key].write(0, tensor)
        self._write_config(folder, torch.float32)

    @contextmanager
    def opened(self, folder: Path) -> Iterator[Source]:
        files = {moment: self._open(folder / moment) for moment in MOMENTS}
        files["weight"] = self._open(folder)
        yield lambda name, part: files[part][self.keys[name]].read()

    def publish(
        self,
        checkpoint: Path,
        target: Path,
        tokenizer: Path,
        card: Card,
        stop_token_ids: Sequence[int],
        heartbeat: Callable[[], None],
    ) -> None:
        """Make a checkpoint the run's result, once it has been read back and checked."""
        base = card.base.path
        stored, untrained = self._open(checkpoint), self._of_towers(base)

        def rounded(key: str) -> Tensor:
            heartbeat()
            return stored[key].read().to(self.specs[key].dtype)

        with new_result(target, tokenizer, card) as folder:
            for name, path in untrained_files(base).items():
                if not (copied := folder / name).exists():
                    copied.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, copied)
            self._write_config(folder, self.dtype)
            if self.kind.can_generate():
                write_generation_config(folder, base, stop_token_ids)
            self._write_as_the_base_was(folder, rounded, untrained, heartbeat)
            self.verify(folder, rounded)

    def verify(self, folder: Path, expected: Callable[[str], Tensor]) -> None:
        """Loaded by transformers, the folder must give these very tensors."""

        def load() -> nn.Module:
            model, report = plainly_loading(self.kind).from_pretrained(
                folder,
                dtype=torch.float32,
                local_files_only=True,
                use_kernels=False,
                output_loading_info=True,
            )
            # The base may lack a tower's tensors too. Those that it has were copied and read back.
            missing = (key for key in report["missing_keys"] if not is_inside(key, self.towers))
            if odd := {*missing, *report["unexpected_keys"]}:
                raise RunError(f"The model was saved, but transformers cannot place {min(odd)}.")
            loaded: nn.Module = model
            return loaded

        model, weights = load_lazily(load, torch.float32)
        state, changed = model.state_dict(keep_vars=True), False
        for key in self.specs:
            wanted, found = expected(key), weights.value(state[key])
            if key not in self.constants and not wanted.isfinite().all():
                raise RunError(f"The model's {key} is not finite. Lower train.learning_rate.")
            if not torch.equal(found.to(wanted.dtype), wanted):
                raise RunError(
                    f"The model's {key} was read back with other values than were trained. "
                    f"Check the disk under {folder.parent}, and submit again."
                )
            unmap(found)
            if key in self.samples:
                changed = changed or not torch.equal(wanted.flatten()[:_SAMPLE], self.samples[key])
        if not changed:
            raise RunError(
                "Training did not change the model. Check that the run is longer than its first "
                "warm-up step, and that train.learning_rate is not too low."
            )

    def _open(self, folder: Path) -> dict[str, Stored]:
        stored = open_weights(weight_files(folder))
        return {key: stored[former] for key, former in self.renaming.keys(stored).items()}

    def _skeleton(self) -> PreTrainedModel:
        with torch.device("meta"):
            return self.kind(copy.deepcopy(self.architecture))

    def _of_towers(self, base: Path) -> dict[str, Stored]:
        """The base's tensors that were never loaded, by their keys in its files."""
        if not self.towers:
            return {}
        stored = open_base(base)
        try:
            names = {one.key: one.name for one in match_keys(self._skeleton(), stored)}
        except CHANGED:
            return {key: one for key, one in stored.items() if is_stored_in(key, self.towers)}
        return {key: stored[key] for key, name in names.items() if is_inside(name, self.towers)}

    def _write_as_the_base_was(
        self,
        folder: Path,
        values: Callable[[str], Tensor],
        untrained: dict[str, Stored],
        heartbeat: Callable[[], None],
    ) -> None:
        """Other programs know a mixture's experts only apart, where transformers has fused them."""
        skeleton = self._skeleton()
        set_conversions(skeleton, self.conversions)
        layers = defaultdict(list)
        for key in self.specs:
            layers[layer[0] if (layer := re.match(r".*?\.\d+\.", key)) else ""].append(key)

        def converted(make: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
            for keys in layers.values():
                yield from convert_back(skeleton, {k: make(k) for k in keys}).items()

        def empty(key: str) -> Tensor:
            return torch.empty(self.specs[key].shape, dtype=self.specs[key].dtype, device="meta")

        try:
            specs = {k: Spec(t.dtype, tuple(t.shape)) for k, t in converted(empty)}
            tensors = converted(values)
        except CHANGED:
            events.warn(
                "this version of transformers does not tell how it renamed the base's tensors, so "
                "the model is saved under its own names, which other programs may not know"
            )
            specs, tensors = self.specs, ((key, values(key)) for key in self.specs)
        files = _create(folder, specs | {k: Spec(t.dtype, t.shape) for k, t in untrained.items()})
        for key, source in untrained.items():
            copied = {key: source.read().to(source.dtype)}
            with written(copied, lambda: lambda own: files[own].read()):
                files[key].write(0, copied[key])
            heartbeat()
        for key, tensor in tensors:
            files[key].write(0, tensor.contiguous())

    def _write_config(self, folder: Path, dtype: torch.dtype) -> None:
        settings = copy.deepcopy(self.settings)
        set_dtype(settings, str(dtype).removeprefix("torch."))
        (folder / CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _settings(base: PreTrainedModel, files: Path) -> dict[str, Any]:
    """Not the live config, which has lost its dropout and may be too new for other programs."""
    settings = read_settings(files)
    if settings.get("model_type") != base.config.model_type:  # Only its language model was loaded.
        settings = json.loads(base.config.to_json_string())
    settings["architectures"] = [type(base).__name__]
    set_vocabulary(settings, base.config.get_text_config().vocab_size)
    if type(base).__name__.endswith("ForSequenceClassification"):
        for key in ("num_labels", "problem_type"):
            settings.pop(key, None)
        settings |= {"id2label": base.config.id2label, "label2id": base.config.label2id}
        if base.config.problem_type:
            settings["problem_type"] = base.config.problem_type
            set_pad_token(settings, base.config.pad_token_id)
    quantization.strip(settings)
    return settings


def _create(folder: Path, specs: dict[str, Spec]) -> dict[str, Stored]:
    folder.mkdir(exist_ok=True)
    return create_weights(folder, specs, MergeConfig.model_construct(max_shard_size=SHARD_BYTES))
