"""What to say of a key that is not known. A hint that is followed must not change the experiment.

So a key is suggested only for a slip of the fingers, or where it is known to mean the same.
"""

import re
from collections.abc import Collection, Iterable
from functools import cache

from launcher.config.peers import NOTES, SAME
from launcher.config.schema import Config
from launcher.config.shapes import Shape

_OF_TRAINING = ("", "model", "task", "data", "adapter", "train", "engine", "slurm")
"""A key in another section is about something else: `evaluate.batch_size` is not training's."""
_AMBIGUOUS = {
    *("name", "type", "config", "version", "revision", "eval", "cache", "memory", "retries"),
    *("temperature", "question", "normalize"),
}
"""Keys that take their meaning from their section."""
_OTHER_WORDS = {"mode", "speed", "user", "notes", "stop", "tile", "grade", "valid", "rank"}
"""Each is one letter from a word of ours."""


def for_key(name: str, section: str, siblings: Collection[str]) -> tuple[str | None, str]:
    """The dotted key that was probably meant, and the sentences to append to the problem."""
    meant, note = _meant(name.strip().lower().replace("-", "_"), section, siblings)
    if not meant:
        return None, f" {note}".rstrip()
    home, _, last = meant.rpartition(".")
    where = f" under `{home}:`" if home else " at the top, not indented"
    return meant, f' Did you mean "{last}"{where * (home != section)}? {note}'.rstrip()


def _meant(word: str, section: str, siblings: Collection[str]) -> tuple[str | None, str]:
    prefix, of_training = f"{section}." * bool(section), section in _OF_TRAINING
    if word not in siblings:
        for name in (prefix + word, word) if of_training else (prefix + word,):
            if name in SAME or name in NOTES:
                return SAME.get(name), NOTES.get(name) or NOTES.get(SAME[name], "")
        # Such as `report_to` under `trackers:`, or `mem` under the merge's own `slurm:`.
        home, _, last = SAME.get(word, "").rpartition(".")
        if last in siblings and home == section.rpartition(".")[2]:
            return prefix + last, NOTES.get(word, "")
    if slip := misspelt(word, siblings):
        return prefix + slip, ""
    meant = _homes().get(word) if of_training else None
    return meant, NOTES.get(meant or "", "")


def for_spelling(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a problem, if the word is a slip for a known one."""
    meant = misspelt(word, known)
    return f' Did you mean "{meant}"?' if meant else ""


def misspelt(word: str, known: Iterable[str]) -> str | None:
    """The one known name that differs only by a slip in each word: not `cpus` and `gpus`."""
    by_words = {tuple(_words(name)): name for name in known}
    typed = _words(word)
    for words, name in by_words.items():
        if "".join(words) == "".join(typed):
            return name
    ours = _OTHER_WORDS.union(*by_words)
    near = [
        name
        for words, name in by_words.items()
        if len(words) == len(typed)
        and all(_is_slip(one, other, ours) for one, other in zip(typed, words, strict=True))
    ]
    return near[0] if len(near) == 1 else None


def _words(name: str) -> list[str]:
    return re.split(r"[\s_-]+", name.strip().lower())


def _is_slip(typed: str, meant: str, words: set[str]) -> bool:
    if typed.removesuffix("s") == meant.removesuffix("s"):
        return True
    if typed in words or re.findall(r"\d", typed) not in ([], re.findall(r"\d", meant)):
        return False
    if len(meant) > 3 and (typed[:1] == meant[0] or len(meant) > 5):
        return _within(typed, meant, 2 if len(meant) > 7 else 1) or typed == meant.replace(
            "ph", "f"
        )
    return sorted(typed) == sorted(meant) and _within(typed, meant, 1)


def _within(one: str, other: str, edits: int) -> bool:
    """An edit adds, drops or changes a letter, or swaps two."""
    if one == other or not edits:
        return one == other
    if one[:1] == other[:1]:
        return _within(one[1:], other[1:], edits)
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    rests += [(one[2:], other[2:])] * (one[:2] == other[:2][::-1])
    return any(_within(*rest, edits - 1) for rest in rests)


@cache
def _homes() -> dict[str, str]:
    """Where a key belongs that was written with its dots, or in the wrong section."""
    keys = list(Shape.of(Config).dotted_keys())
    movable = [key for key in reversed(keys) if key.rpartition(".")[0] in _OF_TRAINING]
    homes = {key.rpartition(".")[2]: key for key in movable}
    homes |= {key: key for key in keys}
    return {name: key for name, key in homes.items() if name not in _AMBIGUOUS}
