"""What a run's result holds besides its weights, be it an adapter or a model."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from launcher import atomic, manifest
from launcher.artifacts import chat_template
from launcher.artifacts.card import Card
from launcher.artifacts.damage import CARD
from launcher.artifacts.files import read_settings
from launcher.artifacts.settings import token_ids
from launcher.compat.transformers import mark_as_edited
from launcher.errors import RunError
from launcher.runs.card import of_result


@contextmanager
def new_result(target: Path, tokenizer: Path, card: Card, **about: str) -> Iterator[Path]:
    """A hidden folder with the tokenizer and the task's files, to fill and check."""
    for leftover in atomic.leftovers(target.resolve()):
        shutil.rmtree(leftover)
    with atomic.new_folder(target) as folder:
        _copy_listed(tokenizer, folder)
        chat_template.repeat_in_settings(folder)
        yield folder
        (folder / CARD).write_text(of_result(card, folder), encoding="utf-8")
        manifest.write(folder, target.name, None, **about)


def _copy_listed(tokenizer: Path, folder: Path) -> None:
    """Training has not read these files for a long time, so a scratch purge takes them first."""
    lost = RunError(f"{tokenizer} was damaged during training. Submit again, which repairs it.")
    if not (cache := manifest.read(tokenizer.parent)):
        raise lost
    for name, entry in cache.files.items():
        if (source := tokenizer.parent / name).is_relative_to(tokenizer):
            copy = folder / source.relative_to(tokenizer)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not source.is_file():
                raise lost
            shutil.copyfile(source, copy)
            if manifest.digest(copy) != entry.xxh128:
                raise lost


def write_generation_config(folder: Path, base: Path, stop_token_ids: Sequence[int]) -> None:
    """The base's, which also stops where the training data ends a turn."""
    if (base / "generation_config.json").exists():
        settings = read_settings(base, "generation_config.json")
    else:
        model = read_settings(base)
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        settings = {key: model[key] for key in keys if model.get(key) is not None}
    mark_as_edited(settings)
    stops = token_ids(settings.get("eos_token_id"))
    if added := [token for token in stop_token_ids if token not in stops]:
        settings["eos_token_id"] = stops + added
    text = json.dumps(settings, indent=2) + "\n"
    (folder / "generation_config.json").write_text(text, encoding="utf-8")
