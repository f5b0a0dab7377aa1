"""The merged model's config.json and generation_config.json."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from launcher.artifacts import quantization
from launcher.artifacts.files import read_settings
from launcher.artifacts.settings import set_dtype, set_pad_token, set_vocabulary, token_ids
from launcher.compat.transformers import mark_as_edited
from launcher.merging.inputs import MergeJob
from launcher.merging.placement import Placement
from launcher.merging.writing import Merged


def model_config(
    job: MergeJob, placement: Placement, merged: Merged, dtype: str | None
) -> dict[str, Any]:
    """The base's file with the least changes, so that whatever read the base reads the merge."""
    config = read_settings(job.base.path) | merged.config_changes
    quantization.strip(config)
    text = config.get("text_config") or config
    if dtype:
        set_dtype(config, dtype)
    if "vocab_size" in placement.sizes:
        set_vocabulary(config, placement.sizes["vocab_size"])
    if "num_labels" in placement.sizes:
        config.pop("num_labels", None)
        config["id2label"] = placement.base.model.config.id2label
        config["label2id"] = placement.base.model.config.label2id
    if head := job.head:
        config.pop("num_labels", None)
        config |= head.settings
        set_pad_token(config, head.pad_token_id)
    if placement.new_head:
        config["architectures"] = [type(placement.base.model).__name__]
    # T5 reads the setting as "scale the decoder's output", and unties what is stored apart anyway.
    if merged.untied and not hasattr(placement.config, "scale_decoder_outputs"):
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    return config


def stop_tokens(tokenizer: Any) -> list[int]:
    """The end of text, and the special token with which the template ends an answer."""
    stops = [tokenizer.eos_token_id]
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}]
    try:
        ending = tokenizer.apply_chat_template(turns, tokenize=False).partition("ANSWER")[2]
    except (ValueError, TypeError, TemplateError):
        ending = ""
    first = tokenizer.encode(ending.strip(), add_special_tokens=False)[:1]
    stops += [token for token in first if token in tokenizer.added_tokens_decoder]
    return [token for token in stops if token is not None]


def generation_config(
    job: MergeJob, placement: Placement, origins: list[Path], stops: list[int]
) -> dict[str, Any]:
    model = placement.base.model
    files = (folder / "generation_config.json" for folder in [job.base.path, *reversed(origins)])
    layers = [read_settings(file.parent, file.name) for file in files if file.is_file()]
    if not model.can_generate():
        return {} if placement.new_head or not layers else layers[0]
    if not (job.base.path / "generation_config.json").is_file():
        layers.insert(0, model.generation_config.to_diff_dict())
    settings = {key: value for layer in layers for key, value in layer.items()}
    named = [layer.get("eos_token_id") for layer in layers]
    if ends := token_ids(*named, stops):
        settings["eos_token_id"] = ends if len(ends) > 1 or isinstance(named[0], list) else ends[0]
    mark_as_edited(settings)
    return settings
