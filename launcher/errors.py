"""The kinds of failure that are shown without a traceback."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""A full disk, a quota, and a limit on a file's size."""


class InputError(Exception):
    """The user's input is wrong (exit code 2). Each problem says where, what, and what to do."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class BadFileError(InputError, ValueError):
    """A model's or an adapter's file is missing or malformed. A caller may add whose it is."""


class RunError(Exception):
    """The work failed for a known reason (exit code 1), which trying again would not change."""


class NodeError(Exception):
    """Something is wrong with this node, so another may do better."""


def is_out_of_room(error: OSError) -> bool:
    return error.errno in OUT_OF_ROOM


def explained(error: RunError | OSError) -> str:
    """The failure as a sentence for the user."""
    if not (isinstance(error, OSError) and error.strerror):
        return str(error)
    text = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if is_out_of_room(error):
        return f"{text} Free some space, and give the same command again."
    if error.errno == errno.EROFS:
        return f"{text} Give this command on a machine that can write there."
    return text


@contextmanager
def as_run_errors() -> Iterator[None]:
    """For Python callers: what a command reports with exit code 1 is a RunError."""
    try:
        yield
    except OSError as error:
        raise RunError(explained(error)) from error


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a problem, or nothing if no known word is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = get_close_matches(word.lower(), by_lower_case, n=1)
    return f' Did you mean "{by_lower_case[nearest[0]]}"?' if nearest else ""
