"""A `datasets.Dataset` becomes a file that jobs, and a run that is resumed later, can read."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher import atomic
from launcher.errors import InputError
from launcher.privacy import Readers

_BATCH = 1000


def is_of_datasets(value: Any) -> bool:
    """Whoever has such an object has imported the library, which takes seconds."""
    kinds = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    library = sys.modules.get("datasets")
    return isinstance(value, tuple(getattr(library, k) for k in kinds if hasattr(library, k)))


def require_writable(dataset: Any, where: str) -> None:
    if isinstance(dataset, dict):
        problem = f"is a {type(dataset).__name__}. Give one of its splits: {', '.join(dataset)}."
    elif not isinstance(dataset, sys.modules["datasets"].Dataset):
        problem = "is an IterableDataset, which may have no end. Give Dataset.from_list(list(it))."
    elif dataset.format["type"] == "custom":
        problem = "has a `with_transform` function, which jobs cannot call. Apply it with `map`."
    elif not len(dataset):
        problem = "is a Dataset without rows."
    else:
        return
    raise InputError(f"{where}: {problem}")


def write(dataset: Any, key: str, cache: Path) -> Path:
    """The same rows in the same order give the same file, which only its owner can read."""
    import pyarrow

    # A cache may be shared, and nobody could use the private file of another.
    folder = cache / f"datasets-{os.getuid()}"
    try:
        file = folder / f"{_digest(dataset)}.parquet"
        if not _is_whole(file, len(dataset)):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            _write(dataset, file)
    except OSError as error:
        raise InputError(
            f"{key}: the Dataset cannot be written to {folder}: {error.strerror or error}. Set "
            "data.cache to a folder with room that all nodes see."
        ) from None
    except (pyarrow.ArrowException, OverflowError) as error:
        raise InputError(
            f"{key}: the Dataset cannot be written as Parquet: {error}. Leave out the columns "
            "that are not trained on, with `select_columns`."
        ) from None
    return file


def _tables(dataset: Any) -> Iterator[Any]:
    """The rows as the user sees them. `dataset.data` still has those that a filter left out."""
    shown = dataset.format
    columns = dataset.column_names if shown["output_all_columns"] else shown["columns"]
    for table in dataset.with_format("arrow").iter(_BATCH):
        yield table.select(columns).replace_schema_metadata().combine_chunks()


def _digest(dataset: Any) -> str:
    """Of the values. A Dataset's own fingerprint follows from how it was made, or is random."""
    digest = hashlib.sha256()
    for table in _tables(dataset):
        holds_json = ["arrow.json" in str(kind) for kind in table.schema.types]
        digest.update(json.dumps([holds_json, table.to_pydict()], default=repr).encode())
    return digest.hexdigest()[:32]


def _is_whole(file: Path, rows: int) -> bool:
    import pyarrow.parquet

    with suppress(OSError, pyarrow.ArrowException):
        return bool(pyarrow.parquet.read_metadata(file).num_rows == rows)
    return False


def _write(dataset: Any, file: Path) -> None:
    import pyarrow.parquet

    partial = atomic.partial_path(file)
    try:
        Readers(everyone=False).create(partial)
        with pyarrow.parquet.ParquetWriter(partial, next(_tables(dataset)).schema) as writer:
            for table in _tables(dataset):
                writer.write_table(table)
        atomic.sync(partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
