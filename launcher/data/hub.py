"""Fetches the files of one split of a hub data set, at one commit."""

import json
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import xxhash

from launcher import atomic
from launcher.config.data import Source
from launcher.data import splits
from launcher.errors import InputError, did_you_mean


def fetch(source: Source, side: str, cache: Path, commit: str | None) -> tuple[list[Path], str]:
    """The files on disk, and their commit. Without the hub, those that were fetched before."""
    from huggingface_hub import HfApi, errors, hf_hub_download

    name = source.path
    request = json.dumps([name, source.revision, source.subset, source.split, side])
    # The hub's own cache cannot say whether it holds all the files of a split.
    receipt = cache / "hub" / f"{xxhash.xxh3_128_hexdigest(request.encode())}.json"
    try:
        info = HfApi().dataset_info(name, revision=commit or source.revision, timeout=20)
        listed = splits.data_files([file.rfilename for file in info.siblings or []])
        configs = (info.card_data.get("configs") if info.card_data else None) or []
        paths = [
            hf_hub_download(name, file, repo_type="dataset", revision=info.sha)
            for file in _split_files(source, side, listed, configs)
        ]
    except errors.GatedRepoError:
        raise InputError(
            f"data.{side}: the hub data set {name} is gated. Accept its terms on the hub, and "
            "set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f'data.{side}: {name} has no revision "{source.revision}".') from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"data.{side}: {name} is neither a file or folder nor a data set on the hub. "
            "If it is a private one, set HF_TOKEN."
        ) from None
    except InputError:
        raise
    except Exception as error:  # The client's network errors share no narrower base.
        if receipt.is_file():
            fetched, paths = json.loads(receipt.read_text(encoding="utf-8"))
            if commit in (None, fetched) and all(Path(path).is_file() for path in paths):
                return [Path(path) for path in paths], fetched
        raise InputError(
            f"data.{side}: {name} is not a file or folder, and could not be fetched from the hub: "
            f"{str(error).strip().partition(chr(10))[0] or type(error).__name__}"
        ) from None
    atomic.write_text(receipt, json.dumps([info.sha, paths]))
    return [Path(path) for path in paths], str(info.sha)


def _split_files(source: Source, side: str, files: list[str], configs: list[Any]) -> list[str]:
    where = f"data.{side}: {source.path}"
    config = _subset(where, source.subset, configs)
    folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
    declared = config.get("data_files")
    if declared:
        patterns = _patterns_by_split(declared)
        chosen = patterns[splits.choose(where, list(patterns), source.split, side)]
        files = [file for file in files if any(_matches(file, folder + p) for p in chosen)]
    else:
        files = [file for file in files if file.startswith(folder)]
    if not files:
        raise InputError(f"{where}: holds no JSON, CSV, Parquet or Arrow files for this split.")
    return files if declared else splits.by_name(where, files, source.split, side)


def _subset(where: str, subset: str | None, configs: list[Any]) -> dict[str, Any]:
    by_name = {config.get("config_name", "default"): config for config in configs}
    if subset in by_name:
        return by_name[subset]
    if subset is None:
        usual = [c for name, c in by_name.items() if c.get("default") or name == "default"]
        if usual or len(configs) <= 1:
            return next(iter(usual or configs), {})
    raise InputError(
        f"{where}: its subsets are {', '.join(by_name) or 'none'}."
        f"{did_you_mean(subset or '', by_name)} Choose one with {{path: ..., subset: NAME}}."
    )


def _patterns_by_split(declared: Any) -> dict[str, list[str]]:
    patterns: dict[str, list[str]] = {}
    for entry in declared if isinstance(declared, list) else [declared]:
        split, path = (
            ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        )
        patterns.setdefault(split, []).extend([path] if isinstance(path, str) else path)
    return patterns


def _matches(file: str, pattern: str) -> bool:
    pattern = pattern.removeprefix("./")
    if "**" in pattern:
        return fnmatch(file, pattern.replace("**/", "*"))
    return fnmatch(file, pattern) and file.count("/") == pattern.count("/")
