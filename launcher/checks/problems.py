"""Gathers the problems of several checks, and gives each its place in the config."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from launcher.config.schema import Config
from launcher.errors import InputError


@dataclass
class Problems:
    place: Callable[[str], str] | None
    found: list[str] = field(default_factory=list)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.add(error.problems)

    def add(self, problems: Iterable[str]) -> None:
        self.found += map(self.placed, problems)

    def placed(self, problem: str) -> str:
        key = re.match(r"(\w+)[\w.-]*(?=: )", problem)
        if self.place and key and key[1] in Config.model_fields:
            return f"{self.place(key[0])}: {problem}"
        return problem

    def stop_if_any(self) -> None:
        if self.found:
            raise InputError(*dict.fromkeys(self.found))
