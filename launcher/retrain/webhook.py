"""Posting an outcome in the form that its receiver shows. No message here holds the URL."""

import base64
import html
import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from launcher import secrets
from launcher.version import __version__

_TRIES = 3
_LONGEST_WAIT = 60
"""Seconds. A receiver that asks for more is left to a later `retrain`."""
_LONGEST_TEXT = 1900
"""In bytes, so that it is under Discord's 2,000 characters however they are counted."""

_FORMATS = {
    # Slack's workflows, at other paths, take the keys that their maker chose.
    "slack": r"hooks\.slack(-gov)?\.com/services/|([\w-]+\.)?discord(app)?\.com/.*/slack$",
    "discord": r"([\w-]+\.)?discord(app)?\.com/",
    "teams": r"([\w-]+\.)*((webhook|outlook)\.office(365)?|logic\.azure|api\.powerplatform)"
    r"\.(com|us)/",
    "google_chat": r"chat\.googleapis\.com/",
}


@dataclass
class Undelivered(Exception):
    cause: str
    away: float | None = None
    """If the receiver is to blame, and not this message: the seconds that it asks to wait."""


def format_of(url: str) -> str:
    parts = urlsplit(url)
    place = f"{parts.hostname}{parts.path}"
    return next((name for name, pattern in _FORMATS.items() if re.match(pattern, place)), "json")


def body(outcome: dict[str, Any], form: str) -> dict[str, Any]:
    """The text may quote rows and paths, so it must not mention anybody."""
    whole = outcome["text"].encode(errors="replace")
    text = whole[:_LONGEST_TEXT].decode(errors="ignore") + "…" * (len(whole) > _LONGEST_TEXT)
    if form == "slack":
        return {"text": html.escape(text, quote=False), "mrkdwn": False}
    if form == "discord":
        verbatim = "```\n" + text.replace("```", "'''") + "\n```"
        return {"content": verbatim, "allowed_mentions": {"parse": []}}
    if form == "google_chat":  # It refuses keys that it does not know.
        return {"text": text.replace("<users/", "< users/")}
    if form == "teams":
        # Without a card, a workflow answers 202 and posts nothing. Other flows on these hosts may
        # read the plain keys.
        block = {"type": "TextBlock", "text": text, "wrap": True}
        card = {"type": "AdaptiveCard", "version": "1.2", "body": [block]}
        attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
        return outcome | {"type": "message", "attachments": [attachment]}
    return outcome


def post(url: str, form: str, outcome: dict[str, Any]) -> None:
    content = json.dumps(body(outcome, format_of(url) if form == "auto" else form)).encode()
    for attempt in range(1, _TRIES + 1):
        try:
            return _post_once(url, content)
        except Undelivered as failure:
            if failure.away is None or failure.away > _LONGEST_WAIT or attempt == _TRIES:
                raise
            time.sleep(max(failure.away, attempt))


def _post_once(url: str, content: bytes) -> None:
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import HTTPRedirectHandler, Request, build_opener

    class NoRedirects(HTTPRedirectHandler):
        """urllib would follow with a GET that has no body, and take its answer for success."""

        def redirect_request(self, *_: Any, **__: Any) -> None:
            return None

    # Discord refuses urllib's own User-Agent.
    headers = {"Content-Type": "application/json", "User-Agent": f"launcher/{__version__}"}
    url, login = secrets.without_login(url)
    if login:
        headers["Authorization"] = "Basic " + base64.b64encode(":".join(login).encode()).decode()
    try:
        build_opener(NoRedirects).open(Request(url, content, headers), timeout=10).close()
    except HTTPError as error:
        cause = f"HTTP {error.code}" + ", a redirect; give the final URL" * (error.code < 400)
        passing = error.code >= 500 or error.code in (408, 429)
        wait = _seconds(error.headers.get("Retry-After", "")) if passing else None
        raise Undelivered(cause, wait) from None
    except (OSError, ValueError, HTTPException) as error:
        raise Undelivered(type(getattr(error, "reason", error)).__name__, 0) from None


def _seconds(retry_after: str) -> float:
    """From a number or a date, and at most a day."""
    from email.utils import parsedate_to_datetime

    seconds = 0.0
    with suppress(ValueError, OverflowError):
        if re.fullmatch(r"\d+(\.\d+)?", retry_after.strip()):
            seconds = float(retry_after)
        else:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
    return min(max(seconds, 0), 86400)
