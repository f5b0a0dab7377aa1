"""The small install for a login node, which lacks the libraries that compute."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from launcher.errors import InputError

LARGE = (
    *("torch", "transformers", "peft", "accelerate", "deepspeed"),
    *("datasets", "pyarrow", "safetensors", "tokenizers", "matplotlib"),
    *("gguf", "sentencepiece"),
)
"""What `pip install .` brings, and `pip install ./login` does not."""
_OF_EVERY_RUN = ("torch", "transformers", "peft")
IN_THE_IMAGE = (
    "Give the command in your image, as in `apptainer exec IMAGE python -m launcher ...`, or "
    "install the whole launcher here (`pip install .`)."
)


def missing(needed: tuple[str, ...] = _OF_EVERY_RUN) -> list[str]:
    """Nothing is imported."""
    return [name for name in needed if not _is_there(name)]


def require(what: str, advice: str = IN_THE_IMAGE, needed: tuple[str, ...] = _OF_EVERY_RUN) -> None:
    if lacking := missing(needed):
        raise InputError(f"{what} needs {lacking[0]}, which is not installed here. {advice}")


@contextmanager
def advising() -> Iterator[None]:
    """For work that only some inputs make need a large library, such as reading Parquet."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (name := (error.name or "").partition(".")[0]) not in LARGE or _is_there(name):
            raise
        raise InputError(
            f"This needs {name}, which is not installed here. {IN_THE_IMAGE}"
        ) from None


def _is_there(name: str) -> bool:
    try:
        spec = find_spec(name)
    except ImportError:
        return False
    # A mere folder of that name in the working directory has no origin.
    return bool(spec and spec.origin)
