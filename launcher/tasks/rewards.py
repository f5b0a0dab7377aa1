"""Calls the rewards on groups of answers. A user's function has TRL's signature."""

import asyncio
import copy
import inspect
import math
import re
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from launcher.config.schema import Config
from launcher.data.matching import matches
from launcher.data.transform import seeded_by
from launcher.deadline import Overdue, within
from launcher.errors import InputError
from launcher.plugins import Plugin
from launcher.tasks.grpo_spec import KEY, GrpoSpec

Rewards = list[float | None]
"""One for each answer. Nothing where the reward does not apply."""


@dataclass(frozen=True)
class AnswerGroup:
    """Answers to one row."""

    origin: str
    row: dict[str, Any]
    """As `PromptRow.for_rewards` gives it."""
    texts: list[str]
    ids: list[list[int]]


@dataclass
class Scored:
    by_reward: list[Rewards] = field(default_factory=list)
    logged: list[tuple[str, float]] = field(default_factory=list)
    """What the user's functions gave to `log_metric`."""


class Scorer:
    """Problems are an `InputError` with the row and the user's line."""

    def __init__(
        self,
        config: Config,
        by_model: Callable[[AnswerGroup], Rewards] | None,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        assert isinstance(config.task, GrpoSpec)
        self._options, self._heartbeat = config.task, heartbeat
        plugins = (config.plugins.get(f"{KEY}.{n}") for n in range(len(config.task.rewards)))
        seconds = config.task.reward_timeout
        self.functions = [UserReward(one, seconds) if one else None for one in plugins]
        self._built_in = {
            "exact_match": self._exact_match,
            "format": self._format,
            "model": by_model or (lambda group: [None] * len(group.texts)),
        }

    def score(self, groups: Sequence[AnswerGroup], step: int, steps: int) -> list[Scored]:
        """`step` of `steps` are done. Each call gets one group, however the ranks share them."""
        found = [Scored() for _ in groups]
        state = SimpleNamespace(global_step=step, max_steps=steps)
        for name, function in zip(self._options.rewards, self.functions, strict=True):
            if function:
                each = function.of(groups, state, found)
            else:
                each = (self._call_built_in(name, group) for group in groups)
            for scored, rewards in zip(found, each, strict=True):
                scored.by_reward.append(rewards)
                self._heartbeat()
        return found

    def _call_built_in(self, name: str, group: AnswerGroup) -> Rewards:
        try:
            with within(self._options.reward_timeout):
                rewards = self._built_in[name](group)
        except Overdue:
            cause = "" if name == "model" else " Its pattern may backtrack without end."
            raise InputError(
                f"{KEY}: {name} took over task.reward_timeout on the row {group.origin}.{cause}"
            ) from None
        if not all(one is None or math.isfinite(one) for one in rewards):
            raise InputError(f"{KEY}: {name} is not finite on the row {group.origin}.")
        return rewards

    def _exact_match(self, group: AnswerGroup) -> Rewards:
        expected, pattern = group.row["expected"], self._options.answer_pattern
        return [
            None if expected is None else float(matches(text, expected, pattern))
            for text in group.texts
        ]

    def _format(self, group: AnswerGroup) -> Rewards:
        pattern = re.compile(self._options.format_pattern or "", re.DOTALL)
        return [float(bool(pattern.fullmatch(text.strip()))) for text in group.texts]


class UserReward:
    _OURS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")

    def __init__(self, plugin: Plugin, seconds: float) -> None:
        self.plugin, self._seconds = plugin, seconds
        self._function = plugin.load(KEY)
        if not callable(self._function) or inspect.isclass(self._function):
            example = f"def {plugin.name}(completions, **kwargs):"
            raise InputError(plugin.says(KEY, f"must be a function, as in `{example}`."))
        parameters = inspect.signature(self._function).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        self._named = [one.name for one in named]
        self._takes_all = any(one.kind == one.VAR_KEYWORD for one in parameters)
        self.columns = [o.name for o in named if o.default is o.empty and o.name not in self._OURS]
        """Those that it cannot do without."""
        self._loop: asyncio.AbstractEventLoop | None = None

    def of(
        self, groups: Sequence[AnswerGroup], state: Any, found: list[Scored]
    ) -> Iterator[Rewards]:
        """An async function is called for all groups at once."""
        waiting: dict[int, Awaitable[Any]] = {}
        for number, group in enumerate(groups):
            arguments = self._arguments(group, state, found[number])
            with seeded_by({"texts": group.texts}), self._running(lambda own=group: own):  # type: ignore[misc]
                result = self._function(**arguments)
            if waiting or inspect.isawaitable(result):
                waiting[number] = result
            else:
                yield self._checked(result, group)
        if waiting:
            yield from self._awaited([groups[number] for number in waiting], [*waiting.values()])

    def _awaited(self, groups: list[AnswerGroup], calls: list[Any]) -> list[Rewards]:
        # One loop for good, since a client that the function keeps is bound to it.
        self._loop = loop = self._loop or asyncio.new_event_loop()
        tasks = [asyncio.ensure_future(call, loop=loop) for call in calls]

        def culprit() -> int:
            failed = (n for n, one in enumerate(tasks) if one.done() and one.exception())
            return next(failed, next((n for n, one in enumerate(tasks) if not one.done()), 0))

        try:
            with (
                redirect_stdout(sys.stderr),
                self._running(lambda: groups[culprit()], lambda: _awaiting(calls[culprit()])),
            ):
                results = loop.run_until_complete(asyncio.gather(*tasks))
        finally:
            for task in tasks:
                task.cancel()
        return [self._checked(*pair) for pair in zip(results, groups, strict=True)]

    @contextmanager
    def _running(
        self,
        group: Callable[[], AnswerGroup],
        suspended: Callable[[], list[traceback.FrameSummary]] = list,
    ) -> Iterator[None]:
        try:
            with self.plugin.running(KEY), within(self._seconds):
                yield
        except InputError as error:
            raise InputError(
                f"{error.problems[0]}\nThat was on the row {group().origin}."
            ) from None
        except Overdue as overdue:
            problem = (
                f"has not returned within task.reward_timeout ({self._seconds} s), on the row "
                f"{group().origin}."
            )
            if not (at := self.plugin.last_own([*suspended(), *overdue.frames])):
                raise InputError(self.plugin.says(KEY, problem)) from None
            place = f"{at.filename}:{at.lineno}: {self.plugin.name}"
            raise InputError(f"{KEY}: {place} {problem}\n    {at.line}") from None

    def _arguments(self, group: AnswerGroup, state: Any, scored: Scored) -> dict[str, Any]:
        row, texts = group.row, group.texts
        answers = [[{"role": "assistant", "content": text}] for text in texts]
        cells: Mapping[str, Any] = dict.fromkeys(self.columns) | row["cells"]
        given = {name: [copy.deepcopy(cell) for _ in texts] for name, cell in cells.items()} | {
            "prompts": [copy.deepcopy(row["prompt"]) for _ in texts],
            "completions": answers if isinstance(row["prompt"], list) else [*texts],
            "completion_ids": copy.deepcopy(group.ids),
            "trainer_state": state,
            "log_extra": lambda column, values: None,
            "log_metric": lambda name, value: scored.logged.append((str(name), float(value))),
        }
        return {name: one for name, one in given.items() if self._takes_all or name in self._named}

    def _checked(self, result: Any, group: AnswerGroup) -> Rewards:
        count = len(group.texts)
        try:
            if isinstance(result, str | dict) or any(isinstance(one, str) for one in result):
                raise TypeError
            rewards = [None if one is None else float(one) for one in result]
        except (TypeError, ValueError):
            rewards = []
        if len(rewards) != count:
            problem = f"must return a list with a number or None for each of its {count} answers"
            problem += f", but returned {repr(result)[:80]}"
        elif bad := [one for one in rewards if one is not None and not math.isfinite(one)]:
            problem = f"must return finite numbers, or None to skip an answer, but gave {bad[0]}"
        else:
            return rewards
        raise InputError(self.plugin.says(KEY, f"{problem} on the row {group.origin}."))


def _awaiting(call: Any) -> list[traceback.FrameSummary]:
    """Where a coroutine is suspended, outermost first."""
    frames = []
    while frame := getattr(call, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        call = call.cr_await
    return traceback.StackSummary.extract(frames)
