"""The datasets of a LLaMA-Factory config, which its `dataset_info.json` describes."""

import json
import os
from pathlib import Path
from typing import Any

from launcher.errors import InputError, did_you_mean
from launcher.starter.peers import datasets, trainer
from launcher.starter.peers.datasets import Dataset
from launcher.starter.peers.experiment import Experiment
from launcher.starter.peers.settings import PeerConfig

_INFO = "dataset_info.json"
_PARTS = {"query": "input", "response": "completion"}
"""Our names for theirs, where they differ."""
_OF_ALPACA = ("prompt", "query", "response", "history")
_OF_ALL = ("system", "tools", "chosen", "rejected")
_MEDIA = ("images", "videos", "audios")
_ROLES = {"user": "user", "assistant": "assistant", "observation": "tool", "system": "system"}
_ELSEWHERE = "The launcher reads local files and Hugging Face datasets. Download the others."


def translate(run: Experiment, stage: str) -> list[Dataset]:
    """Write `data.train` and `data.eval`, and return the datasets to train on."""
    theirs, folder = run.theirs, run.theirs.text("dataset_dir", "data")
    file = None if folder == "ONLINE" else _info_file(run, folder)
    info = _read(file) if file else {}
    missing = f"No {_INFO} was found. Set dataset_dir to its folder, and import again."
    if file:
        run.notes.append(f"The datasets are those of {file}.")
        missing = f"{_INFO} does not give them as local files or Hugging Face datasets."
    if file or folder == "ONLINE":
        theirs.carry("the sources' paths", "dataset_dir")
    else:
        theirs.lose(f"There is no {_INFO} in it on this machine.", "dataset_dir")

    listed: dict[str, list[Dataset]] = {"dataset": [], "eval_dataset": []}
    for key, found in listed.items():
        for name in theirs.names(key):
            if folder == "ONLINE":
                found.append(Dataset(name, path=name, options={"split": "train"}))
            elif file and name in info:
                entry = theirs.inner(key, info[name], f"{key}.{name}")
                entry.place = str(file)
                found.append(_dataset(run, name, entry, file.parent, stage))
            else:
                found.append(Dataset(name, plain=stage == "pt"))
                missing += did_you_mean(name, info)
    train, held_out = listed.values()
    datasets.ignore_unread_columns(run, train + held_out)
    datasets.write(run, "data.train", train, "dataset", missing)
    if held_out:
        datasets.write(run, "data.eval", held_out, "eval_dataset", missing)
    if any(row.get(one.columns.get("input", "")) for one in train for row in one.sample(50)[0]):
        run.notes.append("A row's input follows its prompt after a blank line, not a line break.")
    return train


def _info_file(run: Experiment, folder: str) -> Path | None:
    beside = (run.file.parent / _INFO, Path(_INFO))
    found = run.find(os.path.join(folder, _INFO))  # noqa: PTH118
    return found or next(filter(os.path.isfile, beside), None)


def _read(file: Path) -> dict[str, Any]:
    try:
        info = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"{file}: cannot be read: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{file}:{error.lineno}: is not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise InputError(f"{file}: is not JSON in UTF-8. Save it as that.") from None
    if not isinstance(info, dict):
        raise InputError(f"{file}: must be an object with an entry for each dataset.")
    return info


def _dataset(run: Experiment, name: str, entry: PeerConfig, folder: Path, stage: str) -> Dataset:
    dataset = Dataset(name, entry, plain=stage == "pt")
    others = ("ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")
    if entry.has("hf_hub_url"):
        dataset.path = entry.text("hf_hub_url")
        entry.carry("the source's path", "hf_hub_url")
        entry.needless("hf_hub_url takes precedence.", *others, "file_name")
        if entry.has(key := entry.first("subset", "folder")):
            dataset.options["subset"] = entry.text(key)
            entry.carry("the source's subset", key)
    elif any(map(entry.has, others)):
        entry.lose(_ELSEWHERE, *others, "subset", "folder")
    elif entry.has("file_name"):
        dataset.place(run, folder / entry.text("file_name"))
        entry.carry("the source's path", "file_name")
        entry.needless("The data is local.", "subset", "folder")
    entry.needless("Files are hashed at submission.", "file_sha1")
    dataset.choose_split("split", "train")
    _limit(dataset, entry, "num_samples")
    _columns(dataset, entry, stage)
    tags = entry.section("tags")
    roles = [(ours, tags.text(f"{tag}_tag", ours)) for tag, ours in _ROLES.items()]
    known = datasets.knows_turns(
        tags.text("role_tag", "from"), tags.text("content_tag", "value"), roles
    )
    if known and tags.text("function_tag", "function_call") == "function_call":
        tags.needless("These names are recognized.", *tags.matching("*_tag"))
    else:
        tags.lose(datasets.RENAME, *tags.matching("*_tag"))
    return dataset


def _limit(dataset: Dataset, entry: PeerConfig, key: str) -> None:
    if count := entry.count(key):
        dataset.options["split"] = f"{dataset.options.get('split', 'train')}[:{count}]"
        entry.lose("This many rows are taken from the start, and not drawn at random.", key)


def _columns(dataset: Dataset, entry: PeerConfig, stage: str) -> None:
    columns = entry.section("columns")
    is_alpaca = entry.word("formatting", "alpaca") == "alpaca"
    # An entry that names any column reads no others.
    usual = {"prompt": "instruction", "query": "input", "response": "output"}
    usual = {} if entry.has("columns") else usual | {"messages": "conversations"}
    read = [*(_OF_ALPACA if is_alpaca else ["messages"]), *_OF_ALL]
    if stage == "pt":
        read = ["prompt"]
    elif entry.on("ranking"):
        read = [key for key in read if key != "response"]
    for key in read:
        if name := columns.text(key, usual.get(key, "")):
            dataset.columns["text" if stage == "pt" else _PARTS.get(key, key)] = name
    dataset.usual = not entry.has("columns") and stage != "pt"
    columns.carry("the source's columns", *read)
    columns.lose(trainer.NO_IMAGES, *_MEDIA)
    columns.lose("The launcher lacks KTO.", "kto_tag")
    columns.needless("It is not read in this format.", *_OF_ALPACA, *_OF_ALL, "messages")
    entry.carry("the rows' shape", "formatting", "ranking")


def translate_v1(run: Experiment) -> list[Dataset]:
    """In the newer format, a dataset is a path, or a YAML file that lists several."""
    listed: dict[str, list[Dataset]] = {}
    for key, ours in (("train_dataset", "data.train"), ("eval_dataset", "data.eval")):
        name = run.theirs.text(key)
        if not name.endswith((".yaml", ".yml")):
            listed[key] = [Dataset(name, path=run.located(name), local=run.find(name))] * bool(name)
        elif file := run.find(name):
            entries = PeerConfig.read(file).values.items()
            inner = [run.theirs.inner(key, values, f"{key}.{one}") for one, values in entries]
            listed[key] = [_dataset_v1(run, entry) for entry in inner]
        else:
            listed[key] = [Dataset(name)]
        if listed[key]:
            datasets.write(run, ours, listed[key], key, "They are not on this machine.")
    return listed["train_dataset"]


def _dataset_v1(run: Experiment, entry: PeerConfig) -> Dataset:
    path = entry.text("path")
    dataset = Dataset(entry.prefix.rstrip("."), entry)
    if entry.word("source") == "ms_hub" or "://" in path:
        entry.lose(_ELSEWHERE, "path", "source")
    elif file := run.find(path):
        dataset.place(run, file)
    else:
        dataset.path = path
    entry.carry("the source's path", "path", "source")
    dataset.choose_split("split", "train")
    _limit(dataset, entry, "size")
    if entry.has("weight"):
        dataset.options["weight"] = entry.number("weight")
        entry.carry("the source's weight", "weight")
    if entry.word("converter") == "pair":
        dataset.columns = {"chosen": "chosen", "rejected": "rejected"}
    if entry.word("converter") in ("alpaca", "sharegpt", "pair"):
        entry.carry("the rows' shape", "converter")
    entry.needless("Rows are tokenized once, into the launcher's own cache.", "streaming")
    return dataset
