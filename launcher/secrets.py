"""Telling secrets from other settings, so that none is written to a run folder."""

import re
from collections.abc import Mapping

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASS|CREDENTIALS?|KEY|JWT|AUTH|_PAT)(_|$)", re.IGNORECASE
)
_SECRET_VALUE = re.compile(
    r"://[^/\s:@]*:[^/\s@$][^/\s@]*@"  # a URL's password, unless it is a shell variable
    r"|\b(hf_|gh[pous]_|github_pat_|glpat-|sk-)[\w-]{20}"
    r"|(--(token|password|api-key)|\bwandb login)\s+[\"']?[^\s$\"'`-]"
)
_ASSIGNED = re.compile(
    r"""([\w-]+)=["']?(?!(?:true|false)(?:$|[\s,;"']))[^\s$"'`/]""", re.IGNORECASE
)
"""A name that is given anything but a variable, a command's output, a path or a truth value."""


def is_secret(name: str, value: str | None) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(value or ""))


def holds_secret(line: str) -> bool:
    """Whether a shell line or an option spells a secret out, as opposed to reading one."""
    names = _ASSIGNED.findall(line)
    return bool(_SECRET_VALUE.search(line)) or any(_SECRET_NAME.search(name) for name in names)


def public(env: Mapping[str, str | None]) -> dict[str, str | None]:
    """`env` as it may be stored: a secret's value becomes null, which means "as inherited"."""
    return {name: None if is_secret(name, value) else value for name, value in env.items()}
