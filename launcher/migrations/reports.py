"""Report pages from before they ended in a checksum."""

import re

_START = b'<!doctype html>\n<html lang="en">\n<head>\n'
_END = re.compile(
    rb"<footer>[^<>]* written [-\d]+ [:\d]+ by launcher [^<>\s]+</footer>\n</body>\n</html>\n?\Z"
)


def is_page(content: bytes | None) -> bool:
    """An edit inside it would not show."""
    return bool(content and content.startswith(_START) and _END.search(content))


def says_the_same(earlier: bytes, page: bytes) -> bool:
    return _plain(earlier) == _plain(page)


def _plain(page: bytes) -> bytes:
    """Without its date, and the ids that matplotlib draws at random."""
    return re.sub(rb'(?<=["#])[mp][0-9a-f]{10}\b', b"", _END.sub(b"", page))
