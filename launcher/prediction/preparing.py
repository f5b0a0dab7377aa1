"""Reading and tokenizing all rows, so that a bad one is reported before the queue."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from launcher import atomic, imports
from launcher.config.data import COLUMNS
from launcher.config.schema import Config
from launcher.data import formats, rows
from launcher.data.cells import BadRow, UnknownColumns, as_object, fold
from launcher.data.formats import Record
from launcher.data.ledger import Ledger
from launcher.data.transform import Transform, TransformFailure
from launcher.errors import InputError
from launcher.inference.predictor import Decoding, EncodedRow, Predictor, predictor_for
from launcher.inference.trained import Trained
from launcher.prediction.folder import PredictionFolder, PredictionTask
from launcher.privacy import Readers
from launcher.runs.plan import PinnedFile

_KNOWN = {
    *(name for names in COLUMNS.values() for name in names),
    *("chosen", "query", "anchor", "pos", "positive", "passage", "document"),
}


@dataclass(frozen=True)
class PredictionRequest:
    trained: Trained
    files: list[PinnedFile]
    output: Path
    column: str
    decoding: Decoding
    replace: bool

    @property
    def fingerprint(self) -> str:
        config, plan = self.trained.config, self.trained.plan
        transform = config.data.transform and config.plugins["data.transform"].digest
        facts = [
            [model and model.fingerprint for model in (plan.model, plan.init_from)],
            config.model_dump(include={"task": True, "model": {"dtype", "quantize"}}),
            [config.data.columns, config.data.ignore_columns, transform, self.column],
            [file.fingerprint for file in self.files],
            self.decoding.model_dump(exclude={"batch_size"}),
        ]
        return xxhash.xxh3_128_hexdigest(json.dumps(facts, default=str).encode())


def prepare(request: PredictionRequest) -> PredictionTask:
    with imports.quickly():
        predictor = predictor_for(request.trained, request.decoding)
    target, config = PredictionFolder.beside(request.output), request.trained.config
    transform = Transform(config.plugins["data.transform"]) if config.data.transform else None
    problems, count, sequences, columns = rows.BadRows(), 0, 0, dict[str, None]()
    with atomic.new_folder(target.path) as path:
        Readers.of((file.path for file in request.files), path).restrict(path)
        folder = PredictionFolder(path)
        with folder.rows.open("w", encoding="utf-8") as texts, folder.writing_parts() as add:
            for file, record in _records(request.files, config):
                try:
                    text = _text(as_object(record.value), request.column)
                    row = _encoded(predictor, transform, record, config)
                except BadRow as error:
                    problems.add(file, record.line, error)
                    continue
                layout, parts, seen = row or (None, [], [])
                texts.write(f"{json.dumps([len(parts), layout])}\t{text}\n")
                for part in parts:
                    add(part)
                count, sequences = count + 1, sequences + len(parts)
                columns |= dict.fromkeys(seen)
        problems.report()
        if not sequences:
            raise InputError(f"{request.files[0].path}: has no rows to predict.")
        task = PredictionTask(
            fingerprint=request.fingerprint,
            output=request.output,
            column=request.column,
            decoding=request.decoding,
            stops=request.trained.stops,
            rows=count,
            sequences=sequences,
            columns=list(columns),
            replace=request.replace,
        )
        folder.store(task)
    return task


def _records(files: list[PinnedFile], config: Config) -> Iterator[tuple[PinnedFile, Record]]:
    """Unlike in training, one column makes a row."""
    known = _KNOWN | {fold(name) for one in _mappings(config) for name in one.values()}

    def is_header(names: list[str]) -> bool:
        return not known.isdisjoint(map(fold, names))

    for file in files:
        rule = rows.any_header(file.path, is_header) if config.data.transform else is_header
        yield from ((file, record) for record in formats.read(file.path, rule))


def _text(row: dict[str, Any], column: str) -> str:
    if column in row:
        raise UnknownColumns(f'the rows have a column "{column}". Name another with --column.')
    try:
        (text := formats.dumps(row)).encode()
    except UnicodeEncodeError:
        raise BadRow("the row holds half of a character (a lone surrogate). Remove it.") from None
    return text


def _encoded(
    predictor: Predictor, transform: Transform | None, record: Record, config: Config
) -> EncodedRow | None:
    """Nothing for a row that the transform drops."""
    made = transform(record) if transform else [record]
    if len(made) > 1:
        raise UnknownColumns(
            f"data.transform makes {len(made)} rows of this one. Give rows that it has made, with "
            "data.transform=null."
        )
    if not made:
        return None
    if isinstance(row := made[0].value, TransformFailure):
        raise UnknownColumns(f"{row.reason} If it reads the answer, give the rows an empty one.")
    columns = _columns_of(row, config)
    return predictor.encode(Ledger(config.data.ignore_columns).open(row, columns), columns)


def _mappings(config: Config) -> list[dict[str, str]]:
    sources = (*config.data.sources("train"), *config.data.sources("eval"))
    return [config.data.columns, *(source.columns for source in sources if source.columns)]


def _columns_of(row: dict[str, Any], config: Config) -> dict[str, str]:
    """Those of the source that the row is most like."""
    own = set(map(fold, row))
    return max(_mappings(config), key=lambda one: len(own.intersection(map(fold, one.values()))))
