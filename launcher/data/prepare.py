"""Tokenizes the data once, into the cache that the ranks read."""

import json
import os
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress

from launcher import atomic, locks, manifest
from launcher.artifacts.pinned import PinnedModel
from launcher.artifacts.settings import token_ids
from launcher.config.data import DataConfig
from launcher.config.schema import Config
from launcher.data import corpus, mixing, rows, sources, summary, workers
from launcher.data.cache import CELLS, FORMAT, PART, ROW, Examples, Prepared, row_ends
from launcher.data.encoders import AnyEncoder, encoder_for
from launcher.data.formats import Record
from launcher.data.retrieval_tokens import RetrievalEncoder
from launcher.data.sources import is_large
from launcher.data.summary import Summary
from launcher.data.tokenizer import adapter_stop_ids
from launcher.data.tokens import Encoded, RowStats, Tally
from launcher.errors import InputError
from launcher.privacy import Readers
from launcher.runs.plan import PinnedData
from launcher.runs.queries import TEXTS

_BATCH = 2**17
_SAMPLE = 2**21
_ABANDONED_AFTER = 3600
_LOG_EVERY = 10

Log = Callable[[str], None] | None
"""Takes lines of progress, where a bar cannot be drawn."""


def prepare(config: Config, model: PinnedModel, data: PinnedData, log: Log = None) -> Prepared:
    """The cache for this data, written first if it is missing or damaged."""
    readers = Readers.of((file.path for file in data.inputs if file.path.exists()), data.cache)
    if not Prepared.exists(data.cache):
        try:
            with locks.held(data.cache.with_suffix(".lock")):
                if not Prepared.exists(data.cache):
                    _clear_abandoned(data.cache)
                    with _entry(data.cache) as folder:
                        readers.restrict(folder)
                        _write(folder, config, encoder_for(config, model, data), data, log)
        except OSError as error:
            # A job that took this one for dead may have finished first.
            if not Prepared.exists(data.cache):
                raise InputError(
                    f"data.cache: cannot write to {data.cache.parent}: {error.strerror or error}. "
                    "Set data.cache to a folder with room that all nodes see."
                ) from None
    with suppress(OSError):  # The entry may be someone else's.
        readers.restrict_all(data.cache)
    return Prepared(data.cache)


def summarize(config: Config, model: PinnedModel, data: PinnedData) -> Summary:
    """Exact counts, except for large data that is not yet prepared."""
    if is_large(data) and not Prepared.exists(data.cache):
        result = _estimate(config, encoder_for(config, model, data), data)
    else:
        folder = prepare(config, model, data).folder
        result = Summary.model_validate_json((folder / "summary.json").read_bytes())
        # The same content may have been prepared under other names.
        names = json.loads((folder / "cache.json").read_bytes())["files"]
        for name, file in zip(names, data.files, strict=True):
            result.warnings = [w.replace(f" {name}:", f" {file.path}:") for w in result.warnings]
    result.notes += data.notes
    return result


def summarize_all(config: Config, model: PinnedModel, data: PinnedData, log: Log) -> Summary:
    """Exact counts, however large the data."""
    prepare(config, model, data, log)
    return summarize(config, model, data)


@contextmanager
def _entry(cache: Path) -> Iterator[Path]:
    """A folder to fill. It becomes the entry, or mends one without touching other files in it."""
    if not os.path.lexists(cache):
        with atomic.new_folder(cache) as folder:
            yield folder
            manifest.write(folder, "tokens")
        return
    for path in (cache, cache / "tokenizer", *cache.glob("tokenizer/*/")):
        if path.is_symlink() or path.is_file():
            raise InputError(
                f"data.cache: the tokens must be written again, but {path} is in the way. Move it."
            )
    (folder := atomic.partial_path(cache)).mkdir()
    try:
        yield folder
        written = manifest.write(folder, "tokens")
        Readers.of([folder], cache).restrict_all(folder)
        # Renamed, so that a job which has the old files mapped goes on reading them.
        for file in [*written.files, manifest.NAME]:
            atomic.sync(folder / file)
            (cache / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).replace(cache / file)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _clear_abandoned(cache: Path) -> None:
    for folder in atomic.leftovers(cache):
        written = max(path.stat().st_mtime for path in [folder, *folder.iterdir()])
        if time.time() - written > _ABANDONED_AFTER:
            shutil.rmtree(folder, ignore_errors=True)


def _encode(
    config: Config,
    encoder: AnyEncoder,
    data: PinnedData,
    limits: Mapping[int, float | None],
    read: dict[int, float],
) -> Iterator[Encoded]:
    """Encode these files up to their limits, noting in `read` the share of each that was read."""
    filtered: deque[Tally] = deque()  # One for each batch that is under way.

    def batches() -> Iterator[tuple[int, list[Record]]]:
        for number, limit in limits.items():
            batch, size = [], 0
            filtered.append(Tally())
            for record, made in rows.transformed(config, data.files[number], limit):
                if not made:
                    filtered[-1].add((number, record.line))
                batch += made
                size += sum(one.size + 64 for one in made)
                read[number] = record.done
                if size > _BATCH:
                    yield number, batch
                    batch, size = [], 0
                    filtered.append(Tally())
            yield number, batch

    problems = rows.BadRows()
    size = _SAMPLE if any(limits.values()) else sources.text_size(data.files)
    for encoded in workers.encode(encoder, batches(), workers.count(size)):
        for line, error in encoded.problems:
            problems.add(data.files[encoded.file], line, error)
        encoded.report.filtered = filtered.popleft()
        yield encoded
    problems.report()


def _write(folder: Path, config: Config, encoder: AnyEncoder, data: PinnedData, log: Log) -> None:
    sources.verify(data)
    table, report = _write_tokens(folder, config, encoder, data, log)
    # A file that grew while it was read would be cached under the key of its old content.
    sources.verify(data)
    splits = mixing.split(table, data.files, config.data.eval_size)
    _require_rows(table, splits, config.data, encoder, data, report)
    of_files = np.array([file.side for file in data.files])[table["file"]]
    summary.require_readable(data, report, {split: (of_files == split).sum() for split in splits})
    shared, warnings = _keep_apart(table, splits, config.data, data)
    splits["train"] = mixing.weigh(splits["train"], table, data.files)
    if config.data.eval:
        splits["eval"] = mixing.weigh(splits["eval"], table, data.files)
    np.save(folder / "rows.npy", table)
    for split, index in splits.items():
        np.save(folder / f"{split}.npy", index)

    tokenizer, kinds = encoder.tokenizer, report.kinds
    encoder.save(folder / "tokenizer", kinds)
    about = {
        "format": FORMAT,
        "files": [str(file.path) for file in data.files],
        "vocabulary": len(tokenizer),
        "new_token_ids": encoder.new_token_ids,
        "stop_token_ids": token_ids(encoder.stop_token_ids(kinds), adapter_stop_ids(data)),
    }
    (folder / "cache.json").write_text(json.dumps(about), encoding="utf-8")

    train = Examples(folder, "train", [])
    counts = [len(train), len(splits["eval"]), train.lengths.sum(), train.label_counts.sum()]
    result = summary.describe(data, encoder, report, counts, summary.first_row(train))
    used = np.concatenate(list(splits.values()))
    result.longest = report.largest_sample or int(table["length"][used].max())
    result.eval_rows = len(np.unique(table["prompt"][splits["eval"]]))
    result.also_held_out = shared
    result.warnings += warnings
    if data.corpus and config.task.searches_corpus:
        assert isinstance(encoder, RetrievalEncoder)
        result.notes.append(corpus.write(folder, encoder, data.corpus))
        sources.verify(data)
    (folder / "summary.json").write_text(result.model_dump_json(), encoding="utf-8")


def _write_tokens(
    folder: Path, config: Config, encoder: AnyEncoder, data: PinnedData, log: Log
) -> tuple[NDArray[np.void], RowStats]:
    report, tables, parts = RowStats(), [np.zeros(0, ROW)], [np.zeros(0, PART)]
    read: dict[int, float] = {}
    before = np.cumsum([0] + [file.used for file in data.files])
    # Drawn by this thread, since a second one must not be running when the workers are forked.
    progress = Progress(
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        disable=bool(log) or not sys.stderr.isatty(),
    )
    bar = progress.add_task("Tokenizing", total=int(before[-1]))
    next_line = 0.0
    with (
        (folder / "ids.bin").open("wb") as ids,
        (folder / "trained.bin").open("wb") as trained,
        progress,
    ):
        for encoded in _encode(config, encoder, data, dict.fromkeys(range(len(data.files))), read):
            ids.write(encoded.ids.tobytes())
            trained.write(encoded.trained.tobytes())
            tables.append(encoded.rows)
            parts.append(encoded.parts)
            if encoded.queries:
                with (folder / TEXTS).open("a", encoding="utf-8") as texts:
                    texts.writelines(json.dumps(text[:300]) + "\n" for text in encoded.queries)
            if encoded.cells:
                with (folder / CELLS).open("a", encoding="utf-8") as cells:
                    cells.writelines(f"{text}\n" for text in encoded.cells)
            report.add(encoded.report)
            done = before[encoded.file] + read.get(encoded.file, 1) * data.files[encoded.file].used
            progress.update(bar, completed=done, refresh=True)
            if log and time.monotonic() > next_line:
                count = sum(map(len, tables))
                log(f"Tokenizing: {done / max(before[-1], 1):.0%}, {count:,} examples")
                next_line = time.monotonic() + _LOG_EVERY
    np.save(folder / "parts.npy", np.concatenate(parts))
    return np.concatenate(tables), report


def _require_rows(
    table: NDArray[np.void],
    splits: dict[str, mixing.Index],
    settings: DataConfig,
    encoder: AnyEncoder,
    data: PinnedData,
    report: RowStats,
) -> None:
    train, held_out = (row_ends(table[splits[split]]).sum() for split in ("train", "eval"))
    if settings.eval_size and bool(train) != bool(held_out):
        raise InputError(
            f"data.eval_size: {settings.eval_size} holds out {'all' if held_out else 'none'} of "
            f"the {train + held_out:,} rows. {'Lower' if held_out else 'Raise'} it."
            + _few_prompts(table)
        )
    if not train or (settings.eval and not held_out):
        raise summary.refuse_empty("eval" if train else "train", encoder, data, report)


def _few_prompts(table: NDArray[np.void]) -> str:
    prompts = len(np.unique(table["prompt"]))
    if prompts >= len(np.unique(table["hash"])):
        return ""
    return (
        f" Rows with the same prompt stay together, and these have only {prompts:,}. To split "
        "them all the same, set data.split_by: row."
    )


def _keep_apart(
    table: NDArray[np.void], splits: dict[str, mixing.Index], settings: DataConfig, data: PinnedData
) -> tuple[int, list[str]]:
    """Take held-out rows out of the training split. Returns how many they are, and warnings."""
    train, held_out = table[splits["train"]], table[splits["eval"]]
    if size := settings.eval_size:
        count = row_ends(held_out).sum()
        asked = size if size >= 1 else size * row_ends(table).sum()
        uneven = f"data.eval_size: {size} holds out {count:,} rows.{_few_prompts(table)}"
        return 0, [uneven] * bool(count > 2 * asked + 20)
    is_shared = np.isin(train["prompt"], held_out["prompt"])
    if not is_shared.any():
        return 0, []
    count, first = int(row_ends(train[is_shared]).sum()), train[is_shared][0]
    alike = "have the prompt of" if settings.split_by == "prompt" else "repeat"
    found = f"{count:,} of {row_ends(train).sum():,} training rows {alike} a held-out row"
    place = f"the first at {data.files[first['file']].path}:{first['line']}"
    if settings.train_on_eval:
        return 0, [f"{found}, {place}, so the held-out loss will look better than it is."]
    if is_shared.all():
        raise InputError(
            f"data.eval: {found}, so none is left to train on. Hold out other rows, or use "
            "data.eval_size. To score on trained rows all the same, set data.train_on_eval: true."
        )
    splits["train"] = splits["train"][~is_shared]
    return count, [f"{found}, {place}, and are left out of training."]


def _estimate(config: Config, encoder: AnyEncoder, data: PinnedData) -> Summary:
    read: dict[int, float] = {}
    batches = list(_encode(config, encoder, data, rows.sample(data, _SAMPLE), read))
    return summary.estimate(config.data, data, encoder, batches, read)
