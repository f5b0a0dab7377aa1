"""The user's callbacks. They run on rank 0, and the loop tells the other ranks what they ask for.

Events wait until the loop is between two pieces of work. So a callback never runs in the middle of
a collective or of writing a file, and its exception reaches all ranks.
"""

import inspect
import json
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.events import Event
from launcher.plugins import Plugin

States = dict[str, dict[str, Any]]
"""Each callback's `event.state`, by its key in the config."""


@dataclass(frozen=True)
class Callback:
    key: str
    plugin: Plugin
    function: Callable[[Event], object]

    @classmethod
    def load(cls, key: str, plugin: Plugin) -> "Callback":
        callback = cls(key, plugin, plugin.load(key))
        if problem := _why_unfit(callback.function):
            raise InputError(
                f"{callback.place} {problem}. Write it as `def {plugin.name}(event):`."
            )
        return callback

    @property
    def place(self) -> str:
        file = self.plugin.modules[self.plugin.module].path
        code = getattr(self.function, "__code__", None)
        line = f":{code.co_firstlineno}" if code and code.co_filename == str(file) else ""
        return f"{self.key}: {file}{line}: {self.plugin.name}"

    def call(self, event: Event, states: States) -> set[str]:
        """What it asks for."""
        own = replace(deepcopy(event), state=states.get(self.key, {}))
        try:
            with self.plugin.running(self.key):
                answer = self.function(own)
        except InputError:
            raise
        except (Exception, SystemExit) as error:  # Such as MemoryError, which would be retried.
            raise InputError(f"{self.place} raised {type(error).__name__}: {error}") from None
        if isinstance(answer, str) and answer in ("stop", "save"):
            own.requests.add(answer)
        elif isinstance(answer, str) or answer is True:
            raise InputError(f'{self.place} returned {answer!r}. Return "stop", "save" or nothing.')
        try:
            # At once, so that it sees the same values whether or not the run is resumed.
            states[self.key] = json.loads(json.dumps(own.state))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{self.place} put into event.state what cannot be saved as JSON: {error}."
            ) from None
        return own.requests


@dataclass
class Callbacks:
    """A listener. On the other ranks it has no callbacks, and does not listen."""

    loaded: list[Callback] = field(default_factory=list)
    waiting: list[Event] = field(default_factory=list)

    def __call__(self, event: Event) -> None:
        self.waiting.append(event)

    def load(self, config: Config) -> None:
        self.loaded = load(config)

    def deliver(self, step: int, states: States) -> dict[str, str]:
        """Each request, with the name of the first callback that made it."""
        requests: dict[str, str] = {}
        while self.waiting:
            event = replace(self.waiting.pop(0), step=step)  # A warning does not know its step.
            for callback in self.loaded:
                for request in callback.call(event, states):
                    requests.setdefault(request, callback.plugin.name)
        return requests


def load(config: Config) -> list[Callback]:
    """They are imported, but not called: that might send a message, or write a file."""
    if config.callbacks and config.federated:
        raise InputError(
            "callbacks: cannot be used in a federated run, whose clients train side by side and "
            "have no common step to stop or save at. Remove them, and follow metrics.jsonl."
        )
    plugins = config.plugins.items()
    return [Callback.load(key, one) for key, one in plugins if key.startswith("callbacks.")]


def _why_unfit(function: Any) -> str | None:
    if inspect.isclass(function):
        return "is a class"
    if not callable(function):
        return "is not a function"
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(one) for test in lazy for one in (function, type(function).__call__)):
        return "is async or yields, so its body would never run"
    try:
        inspect.signature(function).bind(None)
    except TypeError as error:
        return f"cannot be called with one event ({error})"
    except ValueError:  # A built-in function may not tell its signature.
        pass
    return None
