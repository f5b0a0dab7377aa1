"""The global batch size in examples, from a peer's micro-batches of rows that may be packed."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.starter.peers.datasets import Dataset
from launcher.starter.peers.experiment import Experiment

_BYTES_PER_TOKEN = 4
_TOKENS_PER_TURN = 5
"""What a chat template writes around a turn."""
_ALPACA_PREAMBLE = 25
_ASSUMED_ROW, _ASSUMED_DOCUMENT = 256, 1024
"""Mean lengths in tokens, for data that is not at hand."""


def write(
    run: Experiment,
    factors: dict[str, int],
    datasets: list[Dataset],
    *,
    packing: str | None = None,
    sharing: int = 1,
    gpus: int = 0,
    is_global: bool = False,
) -> None:
    """The product of `factors`, their keys' values, is the batch of one GPU.

    `packing` is the key that packs rows. `sharing` GPUs work on the same rows, and `gpus` is their
    total if the config implies it.
    """
    rows, terms = 1, [f"{value} ({key})" for key, value in factors.items()]
    for key, value in factors.items():
        if not value:
            raise run.theirs.error(key, "must be at least 1")
        rows *= value
    if not is_global:
        replicas = max((run.gpus or gpus) // sharing, 1)
        rows *= replicas
        terms.append(f"{replicas} ({'GPUs' if sharing == 1 else f'groups of {sharing} GPUs'})")
    comment, todo, examples = f"the global batch: {' x '.join(terms)}", "", rows
    if packing:
        examples, said, todo = _unpacked(run, rows, datasets)
        comment += f" packed rows, {said}"
        run.theirs.carry("train.batch_size, which counts examples and not packed rows", packing)
    run.put("train.batch_size", examples, *factors, comment=comment)
    if not (is_global or run.gpus or gpus):
        least = "one GPU" if sharing == 1 else f"{sharing} GPUs"
        run.mark("train.batch_size", f"This is for {least}. Scale it to those that you trained on.")
    if todo:
        run.mark("train.batch_size", todo)


def _unpacked(run: Experiment, rows: int, datasets: list[Dataset]) -> tuple[int, str, str]:
    """The examples in these packed rows, how that was found, and what is left to confirm."""
    limit = run.value("data.max_length")
    count, exact = _counter(run) if any(one.local for one in datasets) else (len, False)
    measured = [_lengths(run, one, count) for one in datasets]
    todo = (
        f"Their step has {rows * limit} tokens. Divide that by the mean length that `check` shows"
    )
    if measured and all(lengths for lengths, _ in measured):
        tokens = sum(sum(lengths) * scale for lengths, scale in measured)
        mean = tokens / sum(len(lengths) * scale for lengths, scale in measured)
        todo = "" if exact else f"{todo}. The model is not at hand, so tokens were estimated."
    else:
        plain = any(one.plain for one in datasets)
        mean = min(_ASSUMED_DOCUMENT if plain else _ASSUMED_ROW, limit)
        todo += f". The data is not at hand, so {mean} tokens are a guess."
    said = f"each of {limit} tokens, over {mean:.0f} tokens in an example"
    return max(round(rows * limit / mean), 1), said, todo


def _lengths(
    run: Experiment, dataset: Dataset, count: Callable[[str], int]
) -> tuple[list[int], float]:
    """Of the examples that its first rows become, and how many rows each of those stands for."""
    limit, long_rows = run.value("data.max_length"), run.value("data.long_rows")
    rows, total = dataset.sample(run.value("data.max_rows"))
    lengths = []
    for row in rows:
        cells = [row.get(name) for name in dataset.columns.values()]
        texts = list(_texts(cells if any(cells) else [*row.values()]))
        length = sum(map(count, texts)) + (1 if dataset.plain else _TOKENS_PER_TURN * len(texts))
        length += _ALPACA_PREAMBLE * (run.value("data.template") == "alpaca")
        if long_rows == "split":
            lengths += [min(limit, length - start) for start in range(0, length, limit)]
        elif length and (length <= limit or long_rows != "drop"):
            lengths.append(min(length, limit))
    return lengths, total / max(len(rows), 1) * dataset.options.get("weight", 1)


def _texts(cells: list[Any]) -> Iterator[str]:
    for cell in cells:
        if isinstance(cell, list):
            yield from _texts(cell)
        elif isinstance(cell, dict):
            yield from _texts([one for name, one in cell.items() if name not in ("role", "from")])
        elif cell:
            yield str(cell)


def _counter(run: Experiment) -> tuple[Callable[[str], int], bool]:
    """Counts a text's tokens, with the model's tokenizer if that is on this machine."""
    name = str(run.value("model.name"))
    # Neither library has an exception of its own for all that can be wrong with a name or a file.
    with suppress(Exception):
        from huggingface_hub import try_to_load_from_cache
        from tokenizers import Tokenizer

        file: Any = Path(os.path.normpath(run.folder / name), "tokenizer.json")
        if not file.is_file():
            revision = run.value("model.revision")
            file = try_to_load_from_cache(name, "tokenizer.json", revision=revision)
        tokenizer = Tokenizer.from_file(str(file))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return lambda text: len(tokenizer.encode(_valid(text), add_special_tokens=False)), True
    return lambda text: -(-len(_valid(text).encode()) // _BYTES_PER_TOKEN), False


def _valid(text: str) -> str:
    """JSON may hold half of a surrogate pair."""
    return text.encode(errors="replace").decode()
