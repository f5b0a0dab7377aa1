"""Lists a hub dataset at one commit, and fetches the files that are chosen from it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from huggingface_hub import HfApi, RepoFile, errors

from launcher.artifacts.repository import FAILURES, MovedError, Repository, from_one_commit, status
from launcher.data.listing import Listing

T = TypeVar("T")

_WHOLE_BELOW = 1000
"""From so many files on, the list in a dataset's description may be cut short."""


def read(source: Repository, select: Callable[[Listing], T]) -> tuple[T, str]:
    """What `select` took, and its commit. Without the hub, from the files fetched before."""
    if source.commit:  # It never changes, so the hub has nothing to add.
        with suppress(FileNotFoundError):
            return _from_cache(source, select)
    try:
        return from_one_commit(lambda: _from_hub(source, select))
    except FAILURES as error:
        if not isinstance(error, errors.RevisionNotFoundError):
            with suppress(FileNotFoundError):
                return _from_cache(source, select)
        raise OSError(source.problem(error)) from None


def _from_hub(source: Repository, select: Callable[[Listing], T]) -> tuple[T, str]:
    info = source.info()
    names, by_branch = source.receipt(source.commit) if source.commit else None, False
    if not names:
        names, by_branch = _tree(source, source.commit or info.sha), False
    if names is None:
        names, by_branch = _tree(source, source.branch), True
    if names is None:
        names = [file.rfilename for file in info.siblings or []]
        if len(names) >= _WHOLE_BELOW:
            raise OSError("it does not list all files")
    if not names:
        raise ValueError("holds no files.")
    snapshot = source.open("README.md" if "README.md" in names else names[0], info.sha)
    if by_branch and (
        source.info().sha != info.sha
        or source.metadata(snapshot.witness, source.branch).commit_hash != snapshot.commit
    ):
        raise MovedError
    selected = select(Listing.of(names, snapshot.download))
    source.remember(snapshot.commit, names)
    return selected, snapshot.commit


def _tree(source: Repository, revision: str | None) -> list[str] | None:
    """All its pages, or nothing if the server has no such list."""
    tree = HfApi().list_repo_tree(
        source.name, recursive=True, revision=revision, repo_type="dataset"
    )
    names: list[str] = []
    try:
        names.extend(entry.path for entry in tree if isinstance(entry, RepoFile))
    except errors.HfHubHTTPError as error:
        if status(error) != 404 or names:
            raise
        return None
    except (TypeError, LookupError, ValueError):
        raise OSError("its list of files cannot be read") from None
    return names


def _from_cache(source: Repository, select: Callable[[Listing], T]) -> tuple[T, str]:
    folder = source.cached()
    # The cache holds only the files that were asked for, so it cannot serve as the list.
    names = folder and (source.receipt(folder.name) or source.cached_listing(folder.name))
    if not folder or not names:
        raise FileNotFoundError

    def fetch(chosen: list[str]) -> list[Path]:
        if not all((folder / name).is_file() for name in chosen):
            raise FileNotFoundError
        return [folder / name for name in chosen]

    return select(Listing.of(names, fetch)), folder.name
