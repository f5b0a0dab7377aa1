"""All that a model's folder holds besides weights: config, tokenizer, stop tokens, code."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from launcher.errors import InputError
from launcher.merging import configs, copies
from launcher.merging.inputs import Job
from launcher.merging.placement import Placement
from launcher.merging.writing import Merged


def check(job: Job) -> list[str]:
    """Refuses files that do not go together, before any weights are written. Returns warnings."""
    chosen, *others = copies.origins(job.adapters)
    tokens, warnings = copies.added_tokens(chosen), []
    for other in others:
        for number, token in copies.added_tokens(other).items():
            if tokens.get(number) != token:
                raise InputError(
                    f"Token {number} is {token!r} in {other}, but {tokens.get(number)!r} in "
                    f"{chosen}. Adapters with different new tokens cannot be combined."
                )
        if copies.template(other) and copies.template(other) != copies.template(chosen):
            warnings.append(
                f"The chat templates of {chosen} and {other} differ. The first is used."
            )
    files = job.copies
    listing = files.get("modules.json")
    for module in json.loads(listing.read_text(encoding="utf-8-sig")) if listing else []:
        needs_files = module["path"] and not module["type"].endswith("Normalize")
        if needs_files and not any(name.startswith(module["path"] + "/") for name in files):
            raise InputError(
                f"{listing} lists {module['path']}, which is missing. Copy that folder there too."
            )
    return warnings


def write(job: Job, placement: Placement, merged: Merged, dtype: str, folder: Path) -> list[str]:
    """Returns warnings."""
    origins, files = copies.origins(job.adapters), job.copies
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    _write_json(folder / "config.json", configs.model_config(job, placement, merged, dtype))
    warnings = []
    stops = [stop for adapter in job.adapters for stop in copies.stop_tokens(adapter)]
    if any((origin / "tokenizer_config.json").is_file() for origin in origins):
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=job.trust_remote_code
            )
        except Exception as error:
            warnings.append(f"The adapter's tokenizer came along, but does not load: {error}")
        else:
            stops += configs.stop_tokens(tokenizer)
            rows = getattr(placement.base.model.config.get_text_config(), "vocab_size", None)
            if rows and len(tokenizer) > rows:
                warnings.append(
                    f"The tokenizer has {len(tokenizer)} tokens, but the model only {rows} rows "
                    "for them: the adapter was saved without its resized embeddings."
                )
    if settings := configs.generation_config(job, placement, origins, stops):
        _write_json(folder / "generation_config.json", settings)
    return warnings


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
