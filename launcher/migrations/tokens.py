"""Entries of the token cache in format 1, which had no manifest and fewer hashes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from launcher import manifest

_FILES = (
    *("ids.bin", "trained.bin", "rows.npy", "parts.npy", "train.npy", "eval.npy"),
    *("cache.json", "summary.json"),
)


def adopt(folder: Path) -> manifest.Manifest | None:
    """Give the entry a manifest, if it is of that format and its files agree with each other."""
    try:
        if json.loads((folder / "cache.json").read_bytes())["format"] == 1 and _is_whole(folder):
            tokenizer = (f"tokenizer/{name}" for name in manifest.names(folder / "tokenizer"))
            return manifest.write(folder, "tokens", [*_FILES, *tokenizer])
    except (OSError, ValueError, EOFError, KeyError, TypeError):
        pass
    return None


def with_prompts(rows: NDArray[np.void]) -> NDArray[np.void]:
    """Rows were split by their own hash."""
    return rows if "prompt" in (rows.dtype.names or ()) else _with(rows, prompt=rows["hash"])


def with_texts(
    parts: NDArray[np.void], rows: NDArray[np.void], ids: NDArray[Any]
) -> NDArray[np.void]:
    """Texts were the same if their tokens were, and each row's query was one of its own."""
    if "text" in (parts.dtype.names or ()):
        return parts
    ends, tokens = np.cumsum(parts["length"], dtype=np.int64), np.asarray(ids)
    spans = zip((ends - parts["length"]).tolist(), ends.tolist(), strict=True)
    texts = [xxhash.xxh3_64_intdigest(tokens[start:end].tobytes()) for start, end in spans]
    queries = np.cumsum(rows["length"], dtype=np.int64).searchsorted(ends)
    return _with(parts, text=np.array(texts, np.uint64), query=queries)


def _with(table: NDArray[np.void], **hashes: NDArray[Any]) -> NDArray[np.void]:
    wider = np.empty(len(table), [*table.dtype.descr, *((name, "<u8") for name in hashes)])
    for name in wider.dtype.names or ():
        wider[name] = hashes[name] if name in hashes else table[name]
    return wider


def _is_whole(folder: Path) -> bool:
    summary = json.loads((folder / "summary.json").read_bytes())
    rows, parts, train, held_out = (
        np.load(folder / f"{name}.npy", mmap_mode="r")
        for name in ("rows", "parts", "train", "eval")
    )
    ids = np.memmap(folder / "ids.bin", "<i4", mode="r")
    trained = np.memmap(folder / "trained.bin", np.bool_, mode="r")
    return bool(
        len(ids) == len(trained) == rows["length"].sum()
        and rows["line"].all()
        and (len(train), len(held_out)) == (summary["examples"], summary["eval_examples"])
        and rows["length"][train].sum() == summary["tokens"]
        and (
            parts["length"].sum() == len(ids)
            if len(parts)
            else trained.sum() == rows["labels"].sum()
        )
        # What a crash leaves in a file is zeros, and no text is one token eight times over.
        and ids[: len(ids) // 8 * 8].reshape(-1, 8).any(axis=1).all()
        and _has_tokenizer(folder / "tokenizer", chat="are rendered with" in str(summary["notes"]))
    )


def _has_tokenizer(folder: Path, chat: bool) -> bool:
    settings = {path.name: json.loads(path.read_bytes()) for path in folder.glob("*.json")}
    template = (folder / "chat_template.jinja").read_bytes() if chat else b"none"
    has_vocabulary = "tokenizer.json" in settings or any(
        [*folder.glob("vocab*"), *folder.glob("*.model")]
    )
    return "tokenizer_config.json" in settings and has_vocabulary and 0 not in (template or b"\0")
