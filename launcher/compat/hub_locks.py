"""huggingface_hub locks each download. Where `flock` fails, it raises, or may wait for ever."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from launcher.compat import patching


def replace_with(lock: Callable[[Path], AbstractContextManager[None]]) -> None:
    """For the rest of this process, since several threads download at once."""
    from huggingface_hub import file_download

    patching.assign(file_download, "WeakFileLock", lambda path: lock(Path(path)))
