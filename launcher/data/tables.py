"""How a table was written: where its header is, its separator, and whether quotes are its own."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_AHEAD = 500
_QUOTED_CELLS = re.compile(r'(?:(?:"[^"]*(?:""[^"]*)*"|[^"\t\n]*)(?:[\t\n]|\Z))*')


class _Guess(NamedTuple):
    line: int
    separator: str
    width: int
    known: bool
    by_one_name: bool
    """Such as "text" or "conversations", which a title or a value may also be."""


def find_header(
    head: list[str], usual: str, is_header: Callable[[list[str]], bool]
) -> tuple[int, str]:
    """The header's line (from 0) and the separator: those that give known column names.

    Failing that, those that give the most columns, for the error to show. One column has no
    separator to show, and gets the `usual` one of the file's ending.
    """
    guesses: list[_Guess] = []
    for number, line in enumerate(head):
        for separator in dict.fromkeys(usual + ",\t;|"):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells if cell.strip()]
            by_one_name = any(is_header([name]) for name in names)
            # A cell that says "text" is a value, not a header, under a row as wide as its own.
            is_value = by_one_name and any(
                above.width >= len(names) > 1 and above.separator == separator for above in guesses
            )
            is_known = is_header(names) and not is_value
            guesses.append(_Guess(number, separator, len(names), is_known, by_one_name))
    if known := [guess for guess in guesses if guess.known]:
        first = max(known, key=lambda guess: (-guess.line, guess.width))
        below = [guess for guess in known if _is_title(first, head[first.line], guess)]
        best = max(below or [first], key=lambda guess: (-guess.line, guess.width))
    else:
        # Commas below the first line of a TSV file are part of its text.
        likely = [g for g in guesses if usual != "\t" or g.separator == usual or g.line == 0]
        best = max(likely, key=lambda guess: (min(guess.width, 2), -guess.line, guess.width))
    return best.line, best.separator


def _is_title(first: _Guess, text: str, other: _Guess) -> bool:
    padded = first.width == 1 < other.width and other.separator in text
    return first.by_one_name and other.line > first.line and (padded or not other.by_one_name)


def quoted(lines: Iterator[str], tabs: int) -> Iterator[str]:
    """Tab-separated lines as `csv` reads them.

    Excel and pandas quote cells. Most other programs do not, and a quote in their files is text.
    Those have a row on each line, and quotes where the first kind would never put them.
    """
    for line in lines:
        if '"' not in line:
            yield line
            continue
        ahead = [line, *itertools.islice(lines, 2 * _AHEAD)]
        well_quoted = _QUOTED_CELLS.match("".join(ahead)).end()  # type: ignore[union-attr]
        # Near the end of these lines, a quoted cell may just not have ended yet.
        plain = well_quoted < sum(map(len, ahead[:_AHEAD])) and are_rows(ahead, tabs)
        rest = itertools.chain(ahead, lines)
        yield from map(_quote_cells, rest) if plain else rest


def are_rows(lines: list[str], tabs: int) -> bool:
    return all(line.count("\t") == tabs for line in lines if line.strip())


def _quote_cells(line: str) -> str:
    return '"' + line.removesuffix("\n").replace('"', '""').replace("\t", '"\t"') + '"\n'
