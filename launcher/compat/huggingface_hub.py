"""The layout of huggingface_hub's cache, which has no API for incomplete snapshots or for refs."""

from pathlib import Path


def repository_folder(kind: str, name: str) -> Path:
    from huggingface_hub import constants

    folder = f"{kind}s--{name.replace('/', '--')}"
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / folder


def snapshot_folder(repository: Path, commit: str) -> Path:
    return repository / "snapshots" / commit


def ref_file(repository: Path, revision: str) -> Path:
    """It holds the commit that the revision stood for."""
    return repository / "refs" / revision
