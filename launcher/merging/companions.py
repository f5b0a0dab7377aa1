"""All that a model's folder holds besides weights: config, tokenizer, stop tokens, code."""

import json
import shutil
from pathlib import Path
from typing import Any

from launcher.artifacts import chat_template
from launcher.merging import configs, copies, vocabulary
from launcher.merging.inputs import MergeJob
from launcher.merging.placement import Placement


def write(job: MergeJob, placement: Placement, folder: Path) -> None:
    """Refuses a tokenizer that cannot work with the model. config.json is still the base's."""
    origins = copies.origins(job.adapters)
    # AutoTokenizer chooses its class by config.json.
    for name, path in (job.copies | {"config.json": job.base.path / "config.json"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    chat_template.repeat_in_settings(folder)
    tokenizer = vocabulary.checked_tokenizer(job, placement, folder)
    stops = [stop for adapter in job.adapters for stop in copies.stop_tokens(adapter)]
    if any((origin / "tokenizer_config.json").is_file() for origin in origins):
        stops += configs.stop_tokens(tokenizer)
    if settings := configs.generation_config(job, placement, origins, stops):
        write_json(folder / "generation_config.json", settings)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
