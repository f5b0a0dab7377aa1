"""A run's `adapter/` or `model/` from before manifests."""

import json
from contextlib import suppress
from pathlib import Path

import yaml

from launcher import manifest
from launcher.damage import is_weights
from launcher.errors import InputError
from launcher.manifest import Survey
from launcher.migrations import unlisted
from launcher.models.files import file_names, matching, weight_names
from launcher.runs import checksums, metrics
from launcher.runs.folder import RunFolder

_WRITTEN = (
    *("adapter_model.safetensors", "adapter_model.bin", "adapter_config.json"),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "tokenizer.model", "chat_template.jinja"),
)
_UNREADABLE = (InputError, OSError, ValueError, KeyError, TypeError, yaml.YAMLError)


def survey(run: RunFolder) -> Survey:
    folder, tokenizer = run.result, _tokenizer(run)
    present = matching(manifest.names(folder), _WRITTEN)
    weights, config = _required(run)
    sizes = {name: _size(folder / name) for name in [*weights, config, *tokenizer, *present]}
    sizes |= {name: size for name, size in _stock(run).items() if matching([name], _WRITTEN)}
    found = unlisted.survey(folder, sizes, folder / weights[-1])
    # Only a checksum can speak against weights, whose files may be hours apart.
    found.changed = [name for name in found.changed if not is_weights(name)]
    if folder == run.adapter and _is_from_no_checkpoint(run):
        found.changed.append(checksums.WEIGHTS)
    return found


def _required(run: RunFolder) -> tuple[list[str], str]:
    if run.result == run.adapter:
        return [checksums.WEIGHTS], "adapter_config.json"
    with suppress(OSError, ValueError):
        return weight_names(run.model, file_names(run.model), adapter=False), "config.json"
    return ["model.safetensors"], "config.json"


def _tokenizer(run: RunFolder) -> list[str]:
    """The files that were copied from the token cache, as far as that still tells."""
    with suppress(*_UNREADABLE):
        if written := manifest.read(cache := run.plan().data.cache):
            names = [name.partition("tokenizer/")[2] for name in written.files]
        else:
            names = matching(manifest.names(cache / "tokenizer"), _WRITTEN)
        return ["tokenizer_config.json", *filter(None, names)]
    return ["tokenizer_config.json"]


def _stock(run: RunFolder) -> dict[str, int]:
    """A series noted the size of each file when it judged the run."""
    prefix = f"{run.result.name}/"
    with suppress(*_UNREADABLE):
        sizes = dict(json.loads((run.state / "stock.json").read_bytes())["sizes"])
        return {k.removeprefix(prefix): int(v) for k, v in sizes.items() if k.startswith(prefix)}
    return {}


def _is_from_no_checkpoint(run: RunFolder) -> bool:
    """The adapter's weights are a copy of the last round's, or the last or best checkpoint's."""
    weights = run.adapter / checksums.WEIGHTS
    with suppress(*_UNREADABLE):
        config = run.config()
        if config.federated:
            return checksums.agree(run.rounds.adapter(config.federated.rounds), weights) is False
        lines = metrics.read(run.metrics)
        step = max(line["step"] for line in lines)
        losses = [(one["eval_loss"], one["step"]) for one in lines if "eval_loss" in one]
        if config.train.keep_best:
            step = min((one for one in losses if one[1]), default=(0, step))[1]
        # Had that checkpoint been damaged, another would have taken its place.
        steps = [step, *(other for other in run.checkpoint_steps() if other != step)]
        verdicts = (checksums.agree(run.checkpoints / f"step-{one}", weights) for one in steps)
        return next(verdicts) is False and not any(verdicts)
    return False


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
