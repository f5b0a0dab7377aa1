"""When a generated answer counts as the expected one."""

import re


def matches(given: str, expected: str, pattern: str | None) -> bool:
    """Data often holds the bare answer, so an expected text without a match counts whole."""
    wanted = _extracted(expected, pattern)
    return _extracted(given, pattern) == (expected.strip() if wanted is None else wanted)


def _extracted(text: str, pattern: str | None) -> str | None:
    if pattern is None:
        return text.strip()
    found = list(re.finditer(pattern, text))
    if not found:
        return None
    groups = (group for group in found[-1].groups() if group is not None)
    return next(groups, found[-1][0]).strip()
