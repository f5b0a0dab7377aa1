"""Bases, and adapters for them made by plain PEFT with weights that are far from zero."""

import json

import torch
import transformers
from peft import PeftModel, get_peft_model

from launcher import manifest
from launcher.config.merge import MergeConfig
from launcher.merging import inputs, stage
from launcher.merging.replacing import earlier_fingerprint
from launcher.merging.report import REPORT_FILE
from tests import tiny

IDS = torch.arange(tiny.VOCABULARY)[None]


def make_base(folder, name):
    if name.startswith("bert"):
        sizes = {"hidden_size": 32, "intermediate_size": 56, "num_attention_heads": 4}
        config = transformers.BertConfig(
            vocab_size=tiny.VOCABULARY, num_hidden_layers=2, initializer_range=0.1, **sizes
        )
        kind = transformers.BertModel if name == "bert_bare" else transformers.BertForMaskedLM
        kind(config).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    elif name == "tied":
        tiny.model(folder, tie_word_embeddings=True)
    elif name == "llama":
        tiny.model(folder, attention_bias=True)
    elif name == "mixtral":
        tiny.model(folder, name, num_local_experts=4)
    else:
        tiny.model(folder, name)
    # Biases start as zeros, which would hide a merge that forgets them.
    model = load(folder)
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    return folder


def load(folder, kind=None, **options):
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    kind = kind or getattr(transformers, name)
    return kind.from_pretrained(folder, **{"dtype": torch.float32} | options).eval()


def make_adapter(base, folder, config, *, rows=None, size=0.1, seed=0, model=None, **saving):
    """Save the adapter, and return the model as it was in training, unmerged."""
    torch.manual_seed(seed)
    model = model or load(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(size * torch.randn_like(parameter))
    model.save_pretrained(folder, **saving)
    return model


def edit(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def save_smaller_tokenizer(folder, size):
    tiny.tokenizer().save_pretrained(folder)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    vocabulary = {token: number for token, number in model["vocab"].items() if number < size}
    edit(folder / "tokenizer.json", model=model | {"vocab": vocabulary})


def in_plain_peft(base, adapter, rows=None):
    model = load(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return PeftModel.from_pretrained(model, adapter).eval()


def job(adapters, output, *, base=None, weights=None, **options):
    adapters = adapters if isinstance(adapters, list) else [adapters]
    found = list(map(inputs.find_adapter, map(str, adapters), weights or [1.0] * len(adapters)))
    pinned = inputs.find_base(found, base and str(base), None)
    settings = {key: options.pop(key) for key in MergeConfig.model_fields if key in options}
    return inputs.MergeJob(found, pinned, output, MergeConfig(**settings), **options)


def merge(adapters, output, **options):
    return stage.merge(job(adapters, output, **options))[0]


def as_of_an_earlier_release(job):
    """Make the output look as if `job` had been merged before there were manifests."""
    (job.output / manifest.NAME).unlink()
    if settings := job.copies.get("tokenizer_config.json"):  # The template was not repeated there.
        (job.output / settings.name).write_bytes(settings.read_bytes())
    (job.output / "README.md").write_text(
        "---\nlibrary_name: transformers\n---\n\n# Merged model\n\nA base model with its adapter "
        "merged in by launcher 0.1.0. The base's licence applies.\n\n- Checked: all.\n\n"
        "```yaml\nbase:\n  name: base\nmerge:\n  dtype: auto\n```\n"
    )
    report = json.loads((job.output / REPORT_FILE).read_text())
    del report["widened"]
    report["checks"].remove("load")
    report["options"]["dtype"] = job.options.dtype
    report["fingerprint"] = earlier_fingerprint(job)
    files = (path for path in job.output.iterdir() if path.name not in ("README.md", REPORT_FILE))
    report["files"] = {path.name: path.stat().st_size for path in files}
    (job.output / REPORT_FILE).write_text(json.dumps(report))


@torch.no_grad()
def difference(one, other, ids=IDS):
    return float((one(input_ids=ids)[0] - other(input_ids=ids)[0]).abs().max())
