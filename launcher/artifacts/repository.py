"""A model or dataset on the hub at one commit: its files, their cache, and why a request failed.

Mirrors serve files well and the rest of the hub's API poorly. So a commit is the one that the
files' own headers name, and every file must name the same.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import sleep
from typing import Literal, TypeVar

from huggingface_hub import (
    DatasetInfo,
    HfApi,
    HfFileMetadata,
    ModelInfo,
    constants,
    errors,
    get_cached_repo_tree,
    get_hf_file_metadata,
    get_token,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub.utils import httpx, parse_ratelimit_headers, validate_repo_id

from launcher import atomic, locks
from launcher.compat import hub_locks
from launcher.compat.huggingface_hub import ref_file, repository_folder, snapshot_folder

T = TypeVar("T")

PATIENCE = 60
"""The most seconds for which one request waits out a rate limit or a busy server."""
_BUSY = (408, 429, 500, 502, 503, 504)
_LOG_IN = "set HF_TOKEN or run `hf auth login`"


class MovedError(OSError):
    """Two files came from different commits."""


FAILURES = (OSError, errors.HTTPError)
"""What a request can raise. `Repository.problem` puts it into words."""


@dataclass(frozen=True)
class Repository:
    name: str
    kind: Literal["model", "dataset"]
    revision: str
    """The branch, tag or commit that the user named."""
    kept: str | None = None
    """The commit that it stood for when the run began."""

    def __post_init__(self) -> None:
        try:
            validate_repo_id(self.name)
        except errors.HFValidationError:
            raise ValueError(
                f'"{self.name}" is neither a folder nor a hub name (owner/name).'
            ) from None

    @property
    def commit(self) -> str | None:
        """Known without asking, if the revision cannot move."""
        return self.kept or (self.revision if _is_commit(self.revision) else None)

    @property
    def branch(self) -> str:
        return "main" if _is_commit(self.revision) else self.revision

    @property
    def cache(self) -> Path:
        return repository_folder(self.kind, self.name)

    def info(self) -> ModelInfo | DatasetInfo:
        def ask(revision: str) -> ModelInfo | DatasetInfo:
            call = HfApi().model_info if self.kind == "model" else HfApi().dataset_info
            timeout = constants.HF_HUB_ETAG_TIMEOUT
            return patiently(lambda: call(self.name, revision=revision, timeout=timeout), (429,))

        try:
            return ask(self.commit or self.revision)
        except errors.HfHubHTTPError as error:
            if not self.commit or status(error) != 404:
                raise
            return ask(self.branch)

    def open(self, file: str, announced: str | None) -> "HubSnapshot":
        """The commit from which `file` comes. `announced` is the one that the API named."""
        missing = None
        for request in dict.fromkeys(filter(None, [self.commit or announced, self.branch])):
            try:
                found = str(self.metadata(file, request).commit_hash)
            except errors.HfHubHTTPError as error:
                if status(error) != 404:
                    raise
                missing = missing or error
                continue
            # The user knows a commit by the name that the API gives it.
            is_alias = not self.kept and announced == self.commit
            if self.commit in (None, found) or is_alias:
                return HubSnapshot(self, found, request, file)
        raise missing or OSError(f"it no longer serves commit {self.commit}")

    def metadata(self, file: str, request: str) -> HfFileMetadata:
        url = hf_hub_url(self.name, file, repo_type=self.kind, revision=request)
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        answer = patiently(lambda: get_hf_file_metadata(url, timeout=timeout))
        if not re.fullmatch(r"\w[\w.-]*", answer.commit_hash or ""):
            raise OSError("its answer names no commit, so HF_ENDPOINT or a proxy is no hub")
        return answer

    def cached(self) -> Path | None:
        """The snapshot that the revision stood for when it was last fetched, whole or not."""
        commit = self.kept or self.revision
        # Behind a mirror, the client notes the branch's commit, and that commit's other name.
        for _ in range(3):
            if (folder := snapshot_folder(self.cache, commit)).is_dir():
                return folder
            with suppress(OSError, ValueError):
                commit = ref_file(self.cache, commit).read_text().strip() or commit
        return None

    def cached_listing(self, commit: str) -> list[str] | None:
        """What `snapshot_download` noted of a commit's files."""
        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = get_cached_repo_tree(self.name, repo_type=self.kind, revision=commit)
            return [file.path for file in tree]
        return None

    def receipt(self, commit: str) -> list[str] | None:
        """The files that we found a commit to have. The cache holds only those asked for."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(self._receipt(commit).read_text(encoding="utf-8"))
            return [os.fspath(name) for name in stored["files"]] if stored["format"] == 1 else None
        return None

    def remember(self, commit: str, files: list[str]) -> None:
        """So that the revision is found without the hub."""
        notes = {self._receipt(commit): json.dumps({"format": 1, "files": files})}
        if not self.kept and self.revision != commit:
            notes[ref_file(self.cache, self.revision)] = commit
        for path, text in notes.items():
            with suppress(OSError):  # a site's cache may be read-only
                if not path.is_file() or path.read_bytes() != text.encode():
                    atomic.write_text(path, text)

    def _receipt(self, commit: str) -> Path:
        return self.cache / ".launcher" / f"{commit}.json"

    def problem(self, error: BaseException) -> str:
        """The cause of one of `FAILURES`, and what to do about it."""
        # The client reports most refusals as a failed connection.
        while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        name, cache = self.name, constants.HF_HUB_CACHE
        if isinstance(error, errors.HfHubHTTPError):
            return self._refusal(error)
        if isinstance(error, MovedError):
            return (
                f"{name}: the hub serves its files from several commits, which must not be mixed. "
                "Try again once the upload has ended or the mirror has caught up."
            )
        absent = f"{name} is not a folder, is not complete in the cache {cache}, and"
        if isinstance(error, errors.OfflineModeIsEnabled):
            return (
                f"{absent} HF_HUB_OFFLINE forbids fetching it. Unset that, or set HF_HOME to "
                "where it is."
            )
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            return (
                f"{name} cannot be stored in {cache}: {error.strerror}. Set HF_HOME to another "
                "disk."
            )
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return (
            f"{absent} could not be fetched from the hub ({_without_password(cause)}). Check the "
            "network and proxy, or name a folder."
        )

    def _refusal(self, error: errors.HfHubHTTPError) -> str:
        name, code = self.name, status(error)
        origin = "in HF_TOKEN" if os.environ.get("HF_TOKEN") else f"in {constants.HF_TOKEN_PATH}"
        token = "your token has no access" if get_token() else "no token is set"
        said = f" ({error.server_message.strip().rstrip('.')})" if error.server_message else ""
        answer = f"{name}: the hub answered {code}{said}."
        if isinstance(error, errors.GatedRepoError):
            section = "datasets/" * (self.kind == "dataset")
            page = _without_password(f"{constants.ENDPOINT}/{section}{name}")
            return f"{name} is gated, and {token}. Accept its terms at {page}, then {_LOG_IN}."
        if isinstance(error, errors.RevisionNotFoundError):
            return f'{name} has no revision "{self.kept or self.revision}" on the hub.'
        if code == 401 and get_token():
            return (
                f"{answer} The token {origin} is invalid or has expired: {_LOG_IN} with a new "
                "one. If it is valid, check the spelling of the name."
            )
        if isinstance(error, errors.RepositoryNotFoundError) or code == 404:
            what = "a folder nor" if self.kind == "model" else "a file or folder nor a dataset"
            revision = self.kept or self.revision
            at = "" if revision == "main" else f' at revision "{revision}"'
            return (
                f"{name} is neither {what} on the hub{at}. Check the spelling. "
                f"If it is private, {token}: {_LOG_IN}."
            )
        if code == 403 and get_token():
            return (
                f"{answer} The token {origin} may not read it. A fine-grained token needs the "
                "permission for this repository, or for gated ones. A mirror may also bar it."
            )
        if code in (401, 403):
            return f"{answer} No token is set: {_LOG_IN}. A mirror may also bar it."
        if code == 429:
            wait = _asked_wait(error)
            return (
                f"{answer} Its rate limit is reached. Try again "
                f"{'in some minutes' if wait is None else f'in {wait:,} seconds'}."
                f"{'' if get_token() else f' The limit is higher with a token: {_LOG_IN}.'}"
            )
        return f"{answer} Try again later, or name a folder."


@dataclass(frozen=True)
class HubSnapshot:
    """Raises `MovedError` rather than take a file of another commit."""

    repository: Repository
    commit: str
    request: str
    """The revision under which the hub serves it."""
    witness: str
    """A file that it has."""

    @property
    def folder(self) -> Path:
        return snapshot_folder(self.repository.cache, self.commit)

    def has(self, file: str, *, expected: bool = False) -> bool:
        return (self.folder / file).is_file() or bool(self._metadata(file, expected))

    def download(self, files: Iterable[str]) -> list[Path]:
        return in_parallel(self._download, files)

    def confirm(self) -> None:
        """What a branch served is of this commit only if the branch is still there."""
        if not _is_commit(self.request) and not self._metadata(self.witness, expected=True):
            raise MovedError

    def _metadata(self, file: str, expected: bool) -> HfFileMetadata | None:
        try:
            answer = self.repository.metadata(file, self.request)
        except errors.HfHubHTTPError as error:
            # A mirror on an object store answers 403 for what it lacks.
            if status(error) == 404 or (status(error) == 403 and not expected):
                return None
            raise
        if answer.commit_hash != self.commit:
            raise MovedError
        return answer

    def _download(self, file: str) -> Path:
        path, source = self.folder / file, self.repository
        if path.is_file():
            return path
        # Asked here first, since the client would sleep through a rate limit of any length.
        if not (answer := self._metadata(file, expected=True)):
            self.confirm()
            raise ValueError(f"{source.name} lacks its file {file} on the hub.")
        blob = source.cache / "blobs" / Path(answer.etag or file).name
        is_new = not blob.exists()
        if locks.why_no_flock(source.cache):
            hub_locks.replace_with(partial(locks.held, warn=None))
        try:
            try:
                hf_hub_download(source.name, file, repo_type=source.kind, revision=self.request)
            finally:
                self.confirm()
        except MovedError:
            # The client asks for headers and content apart. It may have stored the new content
            # under the old name, for every later reader of the cache.
            for suspect in (path, blob) * is_new:
                suspect.unlink(missing_ok=True)
            raise
        if not path.is_file():
            raise MovedError
        return path


def from_one_commit(fetch: Callable[[], T]) -> T:
    """Start again if the branch moves meanwhile. Unchanged files are not fetched twice."""
    for _ in range(2):
        with suppress(MovedError):
            return fetch()
    return fetch()


def in_parallel(call: Callable[[str], T], files: Iterable[str]) -> list[T]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(call, files))


def patiently(request: Callable[[], T], busy: tuple[int, ...] = _BUSY) -> T:
    waited = 0
    for usual in (1, 2, 4):
        try:
            return request()
        except errors.HfHubHTTPError as error:
            wait = _asked_wait(error) or usual
            waited += wait
            if status(error) not in busy or waited > PATIENCE:
                raise
            if wait > usual:
                print(f"The hub asks for a pause of {wait} seconds.", file=sys.stderr)
        except (httpx.ReadError, httpx.RemoteProtocolError):
            wait = usual
        sleep(wait)
    return request()


def status(error: errors.HfHubHTTPError) -> int:
    return error.response.status_code


def _asked_wait(error: errors.HfHubHTTPError) -> int | None:
    limit = parse_ratelimit_headers(error.response.headers)
    if limit and not limit.remaining:
        return limit.reset_in_seconds
    after = error.response.headers.get("Retry-After", "")
    return int(after) if after.isdecimal() else None


def _is_commit(revision: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision))


_without_password = partial(re.sub, r"(?<=://)[^/\s]*@", "")
