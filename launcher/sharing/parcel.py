"""What of a folder is uploaded: the files that the launcher wrote there, less their local paths."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from launcher.artifacts import snippets
from launcher.artifacts.card import with_base
from launcher.artifacts.damage import CARD, is_weights
from launcher.artifacts.files import read_settings
from launcher.artifacts.findable import HubName, hub_name
from launcher.errors import InputError
from launcher.evaluation.subjects import model_files
from launcher.exporting import report as export_report
from launcher.manifest import Survey
from launcher.merging import card as merge_card
from launcher.merging import known
from launcher.merging import report as merge_report
from launcher.runs import card, result
from launcher.runs.folder import RunFolder

_ADAPTER = "adapter_config.json"
_BASE = "base_model_name_or_path"
_OF_THE_WEIGHTS = ("config.json", "generation_config.json", _ADAPTER, ".index.json")


@dataclass
class Parcel:
    folder: Path
    files: dict[str, Path | bytes]
    left_out: list[str]
    warnings: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        sizes = (len(f) if isinstance(f, bytes) else f.stat().st_size for f in self.files.values())
        return sum(sizes)


def of_export(folder: Path, repository: str, base: str | None) -> Parcel:
    if problem := export_report.problem(folder):
        raise InputError(f"{problem}. Export it again with --replace.")
    found = export_report.survey(folder)
    return _packed(found, list(found.sizes), None, repository, HubName(base) if base else None)


def of_run(run: RunFolder, merged: bool, repository: str, base: str | None) -> Parcel:
    """Its adapter or model, unless the merge is asked for."""
    whole = model_files(run)[1]
    if merged and whole != run.merged:
        raise InputError(f"{run.path} has no merge of its result. Give `merge {run.path}` first.")
    if not (merged or run.result.exists()):
        raise InputError(f"{run.result} is gone. To upload the whole model, name {run.merged}.")
    found = merge_report.survey(run.merged) if merged else result.survey(run)
    names = [name for name in found.sizes if name != merge_report.REPORT_FILE]
    found_as = HubName(base) if base else hub_name(run.plan().model, run.config().model.hub_name)
    text = None
    if not found.hashed:  # The first release copied any file, and its card has paths.
        model = known.model_files(found.folder)
        own = [
            n
            for n in (*names, *model)
            if is_weights(n) or n in model or n.endswith(_OF_THE_WEIGHTS)
        ]
        names = [*dict.fromkeys(own), *[CARD] * (CARD in found.changed)]
    if CARD not in names or not (found.folder / CARD).is_file():
        facts = card.of_run(run)
        if merged and (made := merge_report.read(run.merged)):
            text = merge_card.text(facts, made, found.folder)
        else:
            text = card.of_result(facts, found.folder)
    return _packed(found, names, text, repository, found_as)


def _packed(
    found: Survey, names: list[str], text: str | None, repository: str, base: HubName | None
) -> Parcel:
    folder = found.folder
    # A link leads to a file that the launcher has not written.
    own = [n for n in names if (folder / n).is_file() and not (folder / n).is_symlink()]
    if linked := [name for name in names if (folder / name).is_symlink()]:
        raise InputError(f"{folder / linked[0]} is a link. Put the file itself there.")
    left_out = [name for name in (*found.foreign, *found.sizes) if name not in own]
    left_out = [n for n in dict.fromkeys(left_out) if n not in (merge_report.REPORT_FILE, CARD)]
    parcel = Parcel(folder, {name: folder / name for name in own}, left_out)
    if text := text or (CARD in own and (folder / CARD).read_text("utf-8", "replace")) or None:
        text = with_base(text, base) if base else text
        parcel.files[CARD] = text.replace(snippets.HERE, f'path = "{repository}"').encode()
    for name in (name for name in own if name.endswith("config.json")):
        settings = read_settings(folder, name)
        public = {key: value for key, value in settings.items() if not _is_local(key, value)}
        if name == _ADAPTER and base:
            public |= {_BASE: base.name, "revision": base.revision}
        elif name == _ADAPTER and _BASE not in public:
            public[_BASE] = Path(settings.get(_BASE) or "").name
            parcel.warnings.append(
                "The base is a folder whose name on the hub is not known, so others cannot load "
                "this adapter by its name alone. Give --base OWNER/NAME."
            )
        if public != settings:
            parcel.files[name] = (json.dumps(public, indent=2, ensure_ascii=False) + "\n").encode()
    return parcel


def _is_local(key: str, value: object) -> bool:
    return key.endswith(("_path", "_file")) and isinstance(value, str) and value.startswith("/")
