"""A Python program's config and overrides become what the loader makes of YAML."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from datetime import timedelta
from enum import Enum
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from launcher.api import dataset_files
from launcher.config.layers import ConfigSource, join, nested, shown
from launcher.config.loading import load_data
from launcher.config.locations import default_cache
from launcher.config.tree import MAX_DEPTH, Node
from launcher.errors import InputError

PathLike = str | os.PathLike[str]
ConfigLike = PathLike | Mapping[str, Any]

_TAKES_ROWS = re.compile(r"data\.(train|eval)(\.\d+)?(\.path)?")


@contextmanager
def converted(
    config: ConfigLike, overrides: Mapping[str, Any] | None
) -> Iterator[tuple[ConfigSource, list[Node]]]:
    """Both, with each Dataset written to a file. The block's errors call that file by its key."""
    converter = _Converter()
    layers = converter.layers(config, overrides)
    if converter.datasets:
        # The config says where the files go, so it is first loaded with stand-ins for them.
        data = load_data(*layers)
        for source in data.all_sources:
            if source.path in converter.datasets:
                key, dataset = converter.datasets[source.path]
                file = dataset_files.write(dataset, key, data.cache or default_cache())
                converter.files[source.path] = file
        layers = converter.layers(config, overrides)
    try:
        yield layers
    except InputError as error:
        raise InputError(*map(converter.with_keys, error.problems)) from None


class _Converter:
    def __init__(self) -> None:
        self.datasets: dict[str, tuple[str, Any]] = {}
        """The key and the Dataset that each stand-in path is for."""
        self.files: dict[str, Path] = {}
        """The file that replaces each stand-in."""

    def layers(self, config: Any, overrides: Any) -> tuple[ConfigSource, list[Node]]:
        if not isinstance(config, str | os.PathLike | Mapping):
            raise InputError(f"config: must be a YAML file's path or a dict, not {_kind(config)}.")
        if not isinstance(overrides, Mapping | None):
            raise InputError(
                f'overrides: must be a dict such as {{"train.steps": 20}}, not {_kind(overrides)}.'
            )
        later = [self._override(key, value) for key, value in (overrides or {}).items()]
        if isinstance(config, Mapping):
            return self._node(config, "config", ""), later
        return Path(config).expanduser(), later

    def with_keys(self, problem: str) -> str:
        for stand_in, file in self.files.items():
            problem = problem.replace(str(file), f"<the Dataset in {self.datasets[stand_in][0]}>")
        return problem

    def _override(self, key: Any, value: Any) -> Node:
        names = key.split(".") if isinstance(key, str) and "=" not in key else [""]
        if not all(names) or len(names) > MAX_DEPTH:
            raise InputError(f'overrides: "{shown(key)}" is not a dotted key, such as train.steps.')
        if key == "extends":
            raise InputError("overrides: extends: can only be given in the config.")
        return nested(names, self._node(value, "overrides", key))

    def _node(self, value: Any, place: str, key: str, depth: int = 0) -> Node:
        where = f"{place}: {key}".removesuffix(": ")
        if depth > MAX_DEPTH:
            raise InputError(f"{where}: is nested more than {MAX_DEPTH} levels deep.")
        if dataset_files.is_of_datasets(value):
            if not _TAKES_ROWS.fullmatch(key):
                raise InputError(f"{where}: only data.train and data.eval can be a Dataset.")
            dataset_files.require_writable(value, where)
            stand_in = f"/{place}/{key}.parquet"
            self.datasets[stand_in] = key, value
            value = self.files.get(stand_in, stand_in)
        value = _builtin(value)
        if isinstance(value, str):
            return Node(value, place, quoted=True)
        if value is None or isinstance(value, bool | int | float):
            return Node("null" if value is None else repr(value).lower(), place)
        if isinstance(value, Mapping):
            pairs = ((str(name), item) for name, item in value.items())
            inner = {n: self._node(item, place, join(key, n), depth + 1) for n, item in pairs}
            return Node(inner, place)
        if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
            items = (self._node(v, place, join(key, i), depth + 1) for i, v in enumerate(value))
            return Node(list(items), place)
        if callable(value):
            advice = "Jobs import your code themselves, so name it as file.py:name."
        elif _TAKES_ROWS.fullmatch(key):
            advice = "Give a path, the name of a hub dataset, or a datasets.Dataset."
        else:
            advice = "Give text, a number, a bool, a path, None, a list or a dict."
        raise InputError(f"{where}: cannot be {_kind(value)}. {advice}")


def _builtin(value: Any) -> Any:
    """The plain value that a richer one stands for."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic | numpy.ndarray):
        return value.tolist()
    if isinstance(value, Enum):
        return _builtin(value.value)
    if isinstance(value, os.PathLike):  # Absolute, so that it is never taken for a hub name.
        return str(Path(value).expanduser().absolute())
    if isinstance(value, timedelta):
        return f"{value.total_seconds():.0f}s"
    if isinstance(value, Set):  # The order is part of a run's identity.
        return sorted(value, key=str)
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    # A subclass of str may be one that the child process cannot import.
    return "".join(value) if isinstance(value, str) else value


def _kind(value: Any) -> str:
    return f"of type {type(value).__name__}"
