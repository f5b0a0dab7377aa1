"""What is to be merged, and the checks of it that need no torch."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher import manifest
from launcher.artifacts import hub, quantization
from launcher.artifacts.files import ADAPTER_FILES, read_settings
from launcher.artifacts.header import entries
from launcher.artifacts.heads import ClassifierHead
from launcher.artifacts.pinned import PinnedModel
from launcher.config.merge import MergeConfig
from launcher.errors import InputError
from launcher.merging import copies
from launcher.runs import checksums, delivery, result
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan

_STREAMING_TYPES = {"LORA", "OFT", "BOFT", "HRA", "ROAD", "IA3", "LOHA", "LOKR", "TRAINABLE_TOKENS"}
_UNUSUAL_LORA = (
    *("layer_replication", "use_qalora", "use_bdlora"),
    *("velora_config", "monteclora_config", "megatron_config"),
)
_BASE_ALTERING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
DIVERGED = "Training diverged; merge an earlier checkpoint."
UNGATHERED = (
    "This happens when it is saved under ZeRO-3 or FSDP without gathering the shards "
    "(stage3_gather_16bit_weights_on_model_save). Save it again from the training checkpoint."
)


@dataclass(frozen=True)
class AdapterFiles:
    name: str
    weights: Path
    config_file: Path
    run: RunFolder | None
    """The run that it is the result, a checkpoint, a round or a client of."""
    weight: float

    @property
    def folder(self) -> Path:
        return self.weights.parent

    @property
    def is_result(self) -> bool:
        return self.run is not None and self.folder.resolve() == self.run.adapter.resolve()

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_settings(self.config_file.parent, self.config_file.name)

    @property
    def why_not_streamed(self) -> str | None:
        if self.config["peft_type"] not in _STREAMING_TYPES:
            return f"{self.config['peft_type']} adapters are not known to merge layer by layer"
        setting = next((key for key in _UNUSUAL_LORA if self.config.get(key)), None)
        return setting and f"the adapter uses {setting}"


@dataclass(frozen=True)
class MergeJob:
    adapters: list[AdapterFiles]
    base: PinnedModel
    output: Path
    options: MergeConfig
    replace: bool = False
    stage_of: RunFolder | None = None
    """The run whose merge stage this is. That replaces the run's earlier merge unasked."""
    trust_remote_code: bool = False
    imports: tuple[str, ...] = ()

    @property
    def weighted(self) -> bool:
        """Whether it is anything but one adapter as it was trained."""
        return [adapter.weight for adapter in self.adapters] != [1.0]

    @property
    def head(self) -> ClassifierHead | None:
        """What the outputs mean, if the adapters are a classifier's of ours."""
        saved = (ClassifierHead.saved_in(one.folder) for one in self.adapters)
        planned = (one.run.plan().model.head for one in self.adapters if one.run)
        return next(filter(None, saved), None) or next(filter(None, planned), None)

    @cached_property
    def copies(self) -> dict[str, Path]:
        return copies.gathered(self.base.path, self.adapters)

    @cached_property
    def left_behind(self) -> list[str]:
        return copies.left_behind(self.base.path, self.adapters)

    @cached_property
    def weights_fingerprint(self) -> str:
        return " ".join(manifest.digest(adapter.weights) for adapter in self.adapters)

    @cached_property
    def fingerprint(self) -> str:
        """Of all that decides the output's content, wherever the files lie."""
        read = [adapter.config_file for adapter in self.adapters]
        read += [folder / "generation_config.json" for folder in copies.origins(self.adapters)]
        facts = [
            self.base.fingerprint,
            self.weights_fingerprint,
            self.options.model_dump(include={"dtype", "format", "max_shard_size"}),
            [(adapter.weight, copies.stop_tokens(adapter)) for adapter in self.adapters],
            [path.is_file() and manifest.digest(path) for path in read],
            {name: manifest.digest(path) for name, path in self.copies.items()},
        ]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def result_fingerprint(run: RunFolder) -> str | None:
    """The `weights_fingerprint` of a merge of the run's adapter, if it has one."""
    weights = run.adapter / checksums.WEIGHTS
    return manifest.digest(weights) if weights.is_file() else None


def find_adapter(name: str, weight: float = 1.0) -> AdapterFiles:
    """From a PEFT folder or its weights file, a run folder, a run's checkpoint or a hub name."""
    path = Path(name).expanduser().resolve()
    named_file = Path(name).name if path.is_file() else None
    if not path.exists():
        path = hub.pin(name, adapter=True, key="adapter").path
    else:
        path = Path(name).expanduser().parent.resolve() if named_file else path
        if (run := _run_at(path)) and not run.adapter.is_dir():
            if run.result == run.model:
                raise InputError(
                    f"The run {path} trains all weights, so there is nothing to merge. "
                    f"Its model is {run.model}."
                )
            step = delivery.best_checkpoint(run)
            advice = f", end it with `finish`, or name {run.checkpoints}/step-{step}" * bool(step)
            raise InputError(f"The run {path} has no adapter yet. Let training finish{advice}.")
        path = run.adapter if run else path
        name = str(path)
        _require_whole(path)
    # Federated rounds share one config, in the folder above them.
    config_files = (folder / "adapter_config.json" for folder in (path, path.parent))
    config_file = next(filter(Path.is_file, config_files), None)
    weights = next(filter(Path.is_file, (path / file for file in ADAPTER_FILES)), None)
    if not config_file:
        inner = sorted(path.glob("*/adapter_config.json"))
        advice = f" {inner[-1].parent} has one." if inner else ""
        raise InputError(f"{path} has no adapter_config.json, so it is not a PEFT adapter.{advice}")
    if not weights:
        raise InputError(f"{path} has no weights: neither {' nor '.join(ADAPTER_FILES)}.")
    if named_file not in (None, weights.name, config_file.name):
        raise InputError(
            f"PEFT would read {weights}, not {named_file}. Copy your file into a folder of its "
            f"own with adapter_config.json, under the name {' or '.join(ADAPTER_FILES)}."
        )
    adapter = AdapterFiles(name, weights, config_file, _run_holding(path), weight)
    _check_config(adapter)
    if weights.suffix == ".safetensors":
        check_sizes(weights, {key: entry.size for key, entry in entries(weights).items()})
    return adapter


def _require_whole(folder: Path) -> None:
    """Only a run keeps checksums. Any other adapter is merged as it is."""
    run = _run_holding(folder)
    if run and folder == run.adapter:
        result.require_whole(run)
    elif run and folder.parent != run.path:
        result.require_whole_part(run, folder)


def _run_at(path: Path) -> RunFolder | None:
    run = RunFolder(path)
    return run if run.read("plan", Plan) or run.exists() else None


def _run_holding(folder: Path) -> RunFolder | None:
    for place in folder.parents[:5]:  # The deepest is a checkpoint of a client.
        if run := _run_at(place):
            own = any(map(folder.is_relative_to, (run.checkpoints, run.rounds.path, run.fedit)))
            return run if own or place == folder.parent else None
    return None


def _check_config(adapter: AdapterFiles) -> None:
    config, where = adapter.config, adapter.config_file
    if not isinstance(config.get("peft_type"), str):
        raise InputError(f"{where} names no peft_type, so it was not written by PEFT.")
    init = str(config.get("init_lora_weights")).lower()
    if init.startswith(_BASE_ALTERING_INITS) or config.get("kasa_config"):
        method = "KaSA" if config.get("kasa_config") else init
        raise InputError(
            f"{where}: {method} rewrote the base's weights before training, so the adapter is "
            "wrong for the original base. Convert it to a plain LoRA with PEFT's "
            "save_pretrained(path_initial_model_for_weight_conversion=...); or set "
            '"init_lora_weights": true there, and name the rewritten base with --base.'
        )
    if config.get("alora_invocation_tokens") or config.get("arrow_config"):
        raise InputError(
            f"{where}: an activated or routed LoRA acts differently on each token, which no "
            "weights can express. Serve it with PEFT, unmerged."
        )


def check_sizes(weights: Path, sizes: dict[str, int]) -> None:
    if not sizes:
        raise InputError(f"{weights} is empty: it holds no tensors. {UNGATHERED}")
    if empty := [key for key, size in sizes.items() if size == 0]:
        raise InputError(f"{weights} has zero-size tensors: {some(empty)}. {UNGATHERED}")


def find_base(adapters: list[AdapterFiles], name: str | None, revision: str | None) -> PinnedModel:
    """The user's choice, else the model that the adapters were trained on."""
    if name:
        return hub.pin(name, revision, key="--base")
    first, *others = [_trained_on(adapter, revision) for adapter in adapters]
    if other := next((base for base in others if base.fingerprint != first.fingerprint), None):
        raise InputError(
            f"The adapters were trained on different bases, {first.name} and {other.name}. "
            "Choose one with --base."
        )
    return first


def _trained_on(adapter: AdapterFiles, revision: str | None) -> PinnedModel:
    if adapter.run and not revision:
        return pinned_base(adapter.run)
    name = adapter.config.get("base_model_name_or_path")
    if not name:
        raise InputError(f"{adapter.config_file} names no base model. Name it with --base.")
    try:
        key = f"The base named in {adapter.config_file}"
        return hub.pin(str(name), revision or adapter.config.get("revision"), key=key)
    except InputError as error:
        raise InputError(f"{error} To use another copy, name it with --base.") from None


def pinned_base(run: RunFolder) -> PinnedModel:
    """The run's base, if it still is what was trained on. Makes no network request."""
    base = run.plan().model
    if hub.has_changed(base, key=f"The base of {run.path}"):
        raise InputError(
            f"{base.path} has changed since {run.path} was trained on it. Restore it, or merge "
            "into it all the same with `merge --base`."
        )
    return base


def check(job: MergeJob) -> None:
    problems = []
    if reason := quantization.why_unreadable(job.base):
        problems.append(f"{reason}. With --base, name {quantization.original(job.base)}.")
    if not all(math.isfinite(adapter.weight) and adapter.weight for adapter in job.adapters):
        problems.append("--weight must be a finite number other than 0.")
    if job.weighted:
        problems += [
            f"{adapter.name} is not a plain sum onto the base, so it cannot be weighted or "
            "combined. Merge it alone, and the next adapter into the result (--base)."
            for adapter in job.adapters
            if adapter.config["peft_type"] != "LORA" or adapter.why_not_streamed
        ]
    if problems:
        raise InputError(*problems)


def some(names: list[str]) -> str:
    """The first few of a list, for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
