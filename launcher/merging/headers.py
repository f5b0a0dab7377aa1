"""What a folder's weight files hold and where, read without torch."""

from pathlib import Path
from typing import Any

from launcher.artifacts import header
from launcher.artifacts.files import file_names, read_settings, weight_names
from launcher.errors import InputError


def read_json(path: Path) -> dict[str, Any]:
    try:
        return read_settings(path.parent, path.name)
    except ValueError as error:
        raise InputError(str(error)) from None


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load."""
    try:
        return [folder / name for name in weight_names(folder, file_names(folder), adapter=False)]
    except ValueError as error:
        raise InputError(str(error)) from None


def read_header(path: Path) -> dict[str, header.TensorEntry]:
    try:
        return header.entries(path)
    except ValueError as error:
        raise InputError(str(error)) from None
