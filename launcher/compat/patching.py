"""Changing a library's attributes. A plain assignment would succeed after the name has gone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def assign(owner: Any, name: str, value: Any) -> None:
    """Raises AttributeError unless the attribute exists."""
    getattr(owner, name)
    setattr(owner, name, value)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Like `assign`, until the block ends. What was inherited is then inherited again."""
    own = vars(owner).copy()
    assign(owner, name, value)
    try:
        yield
    finally:
        if name in own:
            setattr(owner, name, own[name])
        else:
            delattr(owner, name)
