"""Taking secrets out of what a job has printed, before it is shown or kept."""

import os
import re
from collections.abc import Callable

from launcher import secrets
from launcher.config.slurm import Resources

_ASSIGNMENT = re.compile(r"""\b([A-Z][A-Z0-9_]*)=("[^"\n]*"|'[^'\n]*'|[^\s"']+)""")
_SHORTEST = 6
"""A shorter value would also be found in text that has nothing to do with it."""


def masker(resources: Resources | None) -> Callable[[str], str]:
    """A setup line may print any variable that it names, and `env` or `set -x` prints all."""
    lines = "\n".join(resources.setup) if resources else ""
    known = [(name, os.environ.get(name)) for name in re.findall(r"\w+", lines)]
    known += [(name, value.strip("\"'")) for name, value in _ASSIGNMENT.findall(lines)]
    if resources:
        known += [(name, value or os.environ.get(name)) for name, value in resources.env.items()]
    hidden = {
        part
        for name, value in known
        if value and not secrets.is_setting(name, value)
        for part in value.splitlines()
        if len(part) >= _SHORTEST
    }

    def assigned(match: re.Match[str]) -> str:
        return match[0] if secrets.is_setting(match[1], match[2]) else f"{match[1]}=..."

    def masked(text: str) -> str:
        for value in sorted(hidden, key=len, reverse=True):
            text = text.replace(value, "...")
        text = _ASSIGNMENT.sub(assigned, secrets.masked(text))
        return re.sub(rf"(?:{secrets.TOKEN.pattern})[\w-]*", "...", text)

    return masked
