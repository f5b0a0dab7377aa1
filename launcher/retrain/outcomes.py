"""What became of runs, and telling people of it once.

Only `retrain` tells: it has the config's secrets, and compute nodes may have no network.
"""

import json
import os
import shlex
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from launcher import atomic, shell
from launcher.config.series import RetrainConfig
from launcher.retrain import webhook
from launcher.retrain.webhook import Undelivered
from launcher.series.folder import Series
from launcher.series.history import Event, Failure, RunEntry, Verdict
from launcher.stages.status import Status

Messenger = Literal["webhook", "notify"]

_MESSENGERS: tuple[Messenger, ...] = ("webhook", "notify")
_NOTIFY_SECONDS = 90
_CALLS, _DAYS = 5, 3
"""A message is given up once it has failed in this many calls of `retrain`, and is this old."""


class Outcome(BaseModel):
    """What a webhook and `retrain.notify` get."""

    event: Event
    text: str
    """One line for people."""
    series: str
    run: str | None = None
    current: str | None
    verdict: Verdict | None = None
    warnings: list[str] = Field(default_factory=list)
    """The run's. They are in the text too, since chats show nothing else."""


class _Message(BaseModel):
    outcome: Outcome
    to: Messenger
    made: float = Field(default_factory=time.time)
    failures: int = 0
    not_before: float = 0

    def note_failure(self, failure: Undelivered) -> bool:
        """Whether it is worth another try."""
        self.failures += 1
        self.not_before = time.time() + (failure.away or 0)
        return self.failures < _CALLS or time.time() < self.made + _DAYS * 86400


class _Outbox(BaseModel):
    format: Literal[1] = 1
    messages: list[_Message] = Field(default_factory=list)

    def add(self, outcomes: Iterable[Outcome]) -> None:
        """What is still waiting, such as a refusal that recurs each time, is not added again."""
        waiting = [(message.outcome, message.to) for message in self.messages]
        new = (pair for pair in product(outcomes, _MESSENGERS) if pair not in waiting)
        self.messages += [_Message(outcome=outcome, to=to) for outcome, to in new]


def note_failure(series: Series, now: Status) -> None:
    if now.state in ("failed", "stopped"):
        with series.editing() as history:
            entry = history[Path(now.run).name]
            if not any(known.submission == entry.submissions for known in entry.failures):
                text = f"{now.state} in {now.stage}: {now.error or now.reason}"
                text += f" (see {now.log})" if now.log else ""
                entry.failures.append(Failure(submission=entry.submissions, text=text))
                entry.warnings = now.warnings


def given_up(series: Series, entry: RunEntry) -> str:
    again = shlex.quote(str(series.run(entry.name).config_file))
    return (
        f"{entry.name} came no further in {entry.without_progress + 1} submissions, so it waits "
        f"for other data or settings. It {series.history()[entry.name].failures[-1].text}. Once "
        f"that is mended, resume it with: python -m launcher submit {again}"
    )


def of_series(series: Series, event: Event, text: str) -> Outcome:
    text = f"{series.path}: {text}"
    return Outcome(event=event, text=text, series=str(series.path), current=series.current())


def untold(series: Series) -> list[Outcome]:
    """Each outcome is returned to one caller only, and is kept for `deliver`."""
    known = series.history()
    if not (known.notices or any(map(_news, known.runs))):
        return []
    with _outbox(series) as outbox, series.editing() as history:
        news = [of_series(series, notice.event, notice.text) for notice in history.notices]
        for entry in history.runs:
            about = {"run": entry.name, "verdict": entry.verdict, "warnings": entry.warnings}
            warned = "".join(f" Warning: {' '.join(one.split())}" for one in entry.warnings)
            for event, text in _news(entry):
                whole = f"{entry.name} {text.removesuffix('.') + '.' if warned else text}{warned}"
                news.append(of_series(series, event, whole).model_copy(update=about))
        outbox.add(news)
        _store(series, outbox)  # Before the history says that they were sent.
        history.notices.clear()
        for entry in history.runs:
            entry.notified = entry.outcome
            for failure in entry.failures:
                failure.notified = True
    return news


def _news(entry: RunEntry) -> list[tuple[Event, str]]:
    news: list[tuple[Event, str]]
    news = [("failed", failure.text) for failure in entry.failures if not failure.notified]
    if entry.outcome and entry.outcome != "lost" and entry.outcome != entry.notified:
        why = {
            "rolled back": f" to {entry.against or 'the base'}",
            "held": f" after a rollback, until `retrain --accept`. It passed: {entry.verdict}",
        }.get(entry.outcome, f": {entry.verdict}")
        news.append((entry.outcome, f"was {entry.outcome}{why}"))
    return news


def deliver(series: Series, settings: RetrainConfig, *more: Outcome) -> list[str]:
    """Give each messenger what it has yet to get, and these outcomes.

    Returns warnings: a messenger's failure is not the run's.
    """
    keeps = series.exists() and os.access(series.path, os.W_OK)
    if not (keeps and (more or _outbox_file(series).exists())):
        return [warning for outcome in more for warning in notify(outcome, settings)]
    warnings, away = [], set()
    with _outbox(series) as outbox:
        outbox.add(more)
        for message in list(outbox.messages):
            if getattr(settings, message.to):
                if message.to in away or message.not_before > time.time():
                    away.add(message.to)
                    continue
                try:
                    _send(message.outcome, message.to, settings)
                except Undelivered as failure:
                    if failure.away is not None:
                        away.add(message.to)
                    again = message.note_failure(failure)
                    next_step = "The next `retrain` tries again." if again else "It is given up."
                    warnings.append(f"{_warning(message.outcome, message.to, failure)} {next_step}")
                    if again:
                        continue
            outbox.messages.remove(message)
            # At once, in case this process is killed. A full disk must not silence the messengers.
            with suppress(OSError):
                _store(series, outbox)
    return warnings


def notify(outcome: Outcome, settings: RetrainConfig) -> list[str]:
    """One try, for where there is no series to keep a message in. Returns warnings."""
    warnings = []
    for messenger in _MESSENGERS:
        try:
            _send(outcome, messenger, settings)
        except Undelivered as failure:
            warnings.append(_warning(outcome, messenger, failure))
    return warnings


def _send(outcome: Outcome, messenger: Messenger, settings: RetrainConfig) -> None:
    content = outcome.model_dump(mode="json")
    if messenger == "webhook" and settings.webhook:
        webhook.post(settings.webhook, settings.webhook_format, content)
    elif messenger == "notify" and settings.notify:
        # A variable cannot hold a NUL, or more than 128 KiB.
        text = outcome.text.replace("\0", "")[:30_000]
        try:
            subprocess.run(
                shell.strictly(settings.notify.run),
                cwd=settings.notify.folder,
                env=os.environ | {"LAUNCHER_EVENT": outcome.event, "LAUNCHER_TEXT": text},
                input=json.dumps(content).encode() + b"\n",
                stdout=subprocess.DEVNULL,
                timeout=_NOTIFY_SECONDS,
                check=True,
            )
        # The exceptions' text would repeat the command, which may hold a secret.
        except subprocess.CalledProcessError as error:
            raise Undelivered(str(error.returncode)) from None
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Undelivered(type(error).__name__, 0) from None


def _warning(outcome: Outcome, messenger: Messenger, failure: Undelivered) -> str:
    return f"retrain.{messenger} failed ({failure.cause}): {outcome.text.removesuffix('.')}."


@contextmanager
def _outbox(series: Series) -> Iterator[_Outbox]:
    """One `retrain` has it at a time, so that no two send the same message."""
    with series.lock("outbox"):
        try:
            outbox = _Outbox.model_validate_json(_outbox_file(series).read_bytes())
        except FileNotFoundError:
            outbox = _Outbox()
        except ValidationError:
            outbox = _Outbox()
            aside = atomic.partial_path(_outbox_file(series)).with_suffix(".damaged")
            _outbox_file(series).rename(aside)
            text = f"some outcomes may not have been sent, as {aside} is damaged."
            outbox.add([of_series(series, "failed", f"{text} `status` lists them all.")])
        yield outbox
        with suppress(OSError):
            _store(series, outbox)


def _store(series: Series, outbox: _Outbox) -> None:
    if outbox.messages:
        atomic.write_text(_outbox_file(series), outbox.model_dump_json(indent=2) + "\n")
    else:
        _outbox_file(series).unlink(missing_ok=True)


def _outbox_file(series: Series) -> Path:
    return series.path / ".outbox.json"
