"""Names that look like held-out data. They choose no split, but show which choices to warn of."""

import os
import re
from pathlib import PurePath

_WORD = (
    r"(?<![a-z])(?:test(?:ing)?|eval(?:uation)?|val(?:id|idation)?|dev|h[eo]ld[-_ ]?out)"
    r"(?:[-_ ]?(?:set|data|split))?(?![a-z])"
)
_NUMBERING = r"(?:[-_. 0-9]|of)*"


def hinted(names: list[str]) -> list[str]:
    """With such a word anywhere, as in `dev-team`."""
    return [name for name, parts in _parts(names) if re.search(_WORD, "/".join(parts))]


def evident(names: list[str]) -> list[str]:
    """Called nothing else, as `Test-01`, or the twin of another, as `north_test` of `north`."""
    every = {"/".join(parts) for _, parts in _parts(names)}

    def is_evident(parts: list[str]) -> bool:
        if any(re.fullmatch(_NUMBERING + _WORD + _NUMBERING, part) for part in parts):
            return True
        whole = "/".join(parts)
        twins = [re.sub(rf"[-_. ]{_WORD}$", "", whole)]
        for word in re.finditer(_WORD, whole):
            twins += [
                whole[: word.start()] + w + whole[word.end() :] for w in ("train", "training")
            ]
        return any(twin != whole and twin in every for twin in twins)

    return [name for name, parts in _parts(names) if is_evident(parts)]


def _parts(names: list[str]) -> list[tuple[str, list[str]]]:
    """Without the ending, and without the folders that all share."""
    shared = len(PurePath(os.path.commonpath([PurePath(n).parent for n in names or ["."]])).parts)
    plain = (PurePath(name.lower().removesuffix(".gz")).with_suffix("") for name in names)
    return [(name, list(path.parts[shared:])) for name, path in zip(names, plain, strict=True)]
