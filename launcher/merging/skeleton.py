"""The model that an adapter was trained on, as modules without weights."""

import copy
import dataclasses
import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig
from peft.utils.integrations import init_empty_weights
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel

from launcher.artifacts.settings import token_ids
from launcher.compat.boft import do_without_extension
from launcher.compat.peft import note_version
from launcher.compat.transformers import from_config
from launcher.errors import InputError
from launcher.merging.inputs import AdapterFiles, MergeJob, some
from launcher.merging.tensors import Stored
from launcher.models.towers import lead_to_text

PREFIX = "base_model.model."
_OBSOLETE = {"merge_weights"}
_TASK_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_WRAPPERS = re.compile(
    r"\.(base_layer|token_adapter|original_module|modules_to_save(\.default)?)(?=\.|$)"
)


def plain_name(name: str) -> str:
    """A name inside a PEFT model, without what PEFT put into it."""
    return _WRAPPERS.sub("", name).removeprefix(PREFIX)


def import_tuners(modules: tuple[str, ...]) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise InputError(f"--import {module} failed: {type(error).__name__}: {error}") from None


def peft_config(adapter: AdapterFiles) -> PeftConfig:
    kind, where = adapter.config["peft_type"], adapter.config_file
    if kind not in PEFT_TYPE_TO_CONFIG_MAPPING:
        raise InputError(
            f'{where}: PEFT does not know the peft_type "{kind}". If a module of yours registers '
            "it with PEFT, name that with --import MODULE."
        )
    try:
        config = PeftConfig.from_peft_type(**copy.deepcopy(adapter.config))
    except (TypeError, ValueError) as error:
        raise InputError(f"{where}: PEFT refuses it: {error}") from None
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise InputError(
            f"{where}: {kind} learns prompts, not weights, so there is nothing to merge."
        )
    # PEFT drops what it does not know, and the checks would agree with it on a wrong model.
    known = {field.name for field in dataclasses.fields(config)} | _OBSOLETE
    if unknown := [key for key, value in adapter.config.items() if value and key not in known]:
        raise InputError(
            f"{where}: the installed PEFT does not know {some(unknown)}, and would merge as if "
            "unset. Use the PEFT that trained it; or remove what does not affect the weights."
        )
    if kind == "BOFT":
        do_without_extension()
    config.inference_mode = True
    note_version(config, adapter.config)  # from_pretrained cannot read a byte order mark.
    return config


def base_config(job: MergeJob) -> PretrainedConfig:
    settings, _ = PretrainedConfig.get_config_dict(job.base.path)
    known = settings.get("model_type") in transformers.CONFIG_MAPPING
    if settings.get("auto_map") and not known and not job.trust_remote_code:
        raise InputError(
            f"{job.base.name} brings its own code. Allow that with --trust-remote-code."
        )
    try:
        return AutoConfig.from_pretrained(job.base.path, trust_remote_code=job.trust_remote_code)
    except (ValueError, OSError, ImportError) as error:
        raise InputError(f"transformers cannot read {job.base.path}/config.json: {error}") from None


def candidates(job: MergeJob, config: PretrainedConfig) -> list[Any]:
    """The classes that the adapter may have been trained on, the likeliest first."""
    settings = job.adapters[0].config
    named = [(settings.get("auto_mapping") or {}).get("base_model_class")]
    task, own = settings.get("task_type") or "", config.architectures or []
    if task == "CAUSAL_LM" and config.sub_configs:  # The Auto class may be a part of the release.
        named += [name for name in own if _generates(name)]
    named += [_TASK_CLASSES.get(task), *own]
    if task == "CAUSAL_LM" and config.sub_configs:
        named += ["AutoModelForMultimodalLM"]
    named += [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModel")]
    classes = (getattr(transformers, name, None) for name in [*named, "AutoModel"] if name)
    return [
        kind
        for kind in dict.fromkeys(filter(None, classes))
        if isinstance(config, getattr(kind, "config_class", None) or object)
    ]


def _generates(name: str) -> bool:
    return issubclass(getattr(transformers, name, object), transformers.GenerationMixin)


def has_modules(model: PreTrainedModel, keys: Iterable[str]) -> bool:
    """Whether each of an adapter's tensors that lies in a numbered layer finds that layer."""
    layers = (re.match(r".*?\.\d+(?=\.)", plain_name(key)) for key in keys)
    return {layer[0] for layer in layers if layer} <= dict(model.named_modules()).keys()


@contextmanager
def shared_permutations() -> Iterator[None]:
    """BOFT gives each layer a dense matrix, which together would outweigh the model."""
    seen: list[torch.Tensor] = []

    def share(module: torch.nn.Module, name: str, buffer: torch.Tensor | None) -> Any:
        if buffer is None or buffer.is_meta or name != "boft_P":
            return None
        if (twin := next((other for other in seen if other.equal(buffer)), None)) is None:
            seen.append(buffer)
        return twin

    with torch.nn.modules.module.register_module_buffer_registration_hook(share):
        yield


def build(kind: Any, config: PretrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    config = copy.deepcopy(config)
    with init_empty_weights(include_buffers=False):
        if hasattr(kind, "from_config"):
            model = kind.from_config(
                config, dtype=torch.float32, trust_remote_code=trust_remote_code
            )
        else:
            model = from_config(kind, config, torch.float32)
    # Moving parameters to the meta device has parted the tied ones.
    model.tie_weights()
    lead_to_text(model)
    return model.eval()


def trained_sizes(
    model: PreTrainedModel, adapter: AdapterFiles, stored: dict[str, Stored]
) -> dict[str, int]:
    """The vocabulary and the number of labels in training, where they differ from the base's."""
    shapes = {plain_name(key): t.shape for key, t in stored.items() if len(t.shape) == 2}
    names = {module: name for name, module in model.named_modules()}
    sizes = {}
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", None)
    if vocabulary and model.main_input_name == "input_ids":
        embedding, head = (
            names.get(model.get_input_embeddings()),
            names.get(model.get_output_embeddings()),
        )
        telling = [(f"{embedding}.weight", 0), (f"{head}.weight", 0)]
        telling += [(f"{embedding}.lora_embedding_A", 1), (f"{head}.lora_B.weight", 0)]
        rows = len(model.get_input_embeddings().weight)
        least = max(rows, max(trained_tokens(adapter), default=0) + 1)
        trained = next((shapes[key][axis] for key, axis in telling if key in shapes), least)
        if trained != rows:
            sizes["vocab_size"] = trained
    if type(model).__name__.endswith("Classification"):
        head = [name for module, name in names.items() if isinstance(module, torch.nn.Linear)][-1]
        labels = shapes.get(f"{head}.weight", (model.config.num_labels,))[0]
        if labels != model.config.num_labels:
            sizes["num_labels"] = labels
    return sizes


def trained_tokens(adapter: AdapterFiles) -> list[int]:
    tokens = (
        adapter.config.get("trainable_token_indices") or adapter.config.get("token_indices") or []
    )
    return token_ids(tokens)


def resized(config: PretrainedConfig, sizes: dict[str, int]) -> PretrainedConfig:
    config = copy.deepcopy(config)
    if "vocab_size" in sizes:
        config.get_text_config().vocab_size = sizes["vocab_size"]
    if "num_labels" in sizes:
        config.num_labels = sizes["num_labels"]
    return config
