"""Which files are clients, and what they are called."""

import os
import re
from pathlib import Path

from launcher.config.data import GLOBAL_TEST
from launcher.data import formats
from launcher.errors import InputError

_FEDIT_CLIENT = re.compile(r"local_training_(\w.*)", re.IGNORECASE)
GLOBAL_TRAINING = "global_training"


def stem(path: Path) -> str:
    return path.name[: path.name.lower().rindex(formats.suffix(path))]


def of_clients(source: str, names: list[str]) -> list[str]:
    """The clients among the files of one source."""
    stems = {name: stem(Path(name)) for name in names}
    chosen = [name for name in names if stems[name].lower() not in (GLOBAL_TEST, GLOBAL_TRAINING)]
    named = [name for name in chosen if _FEDIT_CLIENT.fullmatch(stems[name])]
    if named and Path(source).is_dir():
        # FedIT keeps its partitions side by side, as data/10 and data/20.
        chosen = [name for name in named if "/" not in name] or named
        if len(folders := sorted({str(Path(source, name).parent) for name in chosen})) > 1:
            raise InputError(
                f"data.train: {source} has several partitions. Name one: {', '.join(folders[:5])}."
            )
    if not chosen:
        raise InputError(f"data.train: {source} has only global files, and none of a client.")
    return chosen


def are_also_pooled(names: list[str]) -> bool:
    """Whether the clients' files come with the one that has all of their rows again."""
    stems = [stem(Path(name)).lower() for name in names]
    return GLOBAL_TRAINING in stems and any(map(_FEDIT_CLIENT.fullmatch, stems))


def names(paths: list[Path]) -> list[str]:
    """The shortest form that tells the files apart. Each also names a folder."""
    root = os.path.commonpath([path.parent for path in paths])
    stems = [stem(path) for path in paths]
    ids = [match[1] if (match := _FEDIT_CLIENT.fullmatch(one)) else one for one in stems]
    places = [path.relative_to(root) for path in paths]
    for form in (
        ids,
        ["-".join([*place.parent.parts, one]) for place, one in zip(places, stems, strict=True)],
        ["-".join(place.parts) for place in places],
    ):
        form = [re.sub(r"^\.", "_", name) for name in form]
        if len(set(form)) == len(form):
            return form
    twice = next(path for path, name in zip(paths, form, strict=True) if form.count(name) > 1)
    raise InputError(f"data.train: {twice} is there twice. Each file is one client.")
