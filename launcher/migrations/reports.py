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
    return _END.sub(b"", earlier) == _END.sub(b"", page)
