"""Uploading a result, from the machine on which the command is given."""

from pathlib import Path

from launcher.api.reporting import Reporter
from launcher.api.results import PushResult
from launcher.api.workflows import finished
from launcher.config.fields import format_size
from launcher.errors import InputError
from launcher.exporting import report
from launcher.merging.inputs import some
from launcher.runs.folder import RunFolder
from launcher.sharing import parcel, upload


def push(
    path: Path,
    repository: str,
    reporter: Reporter,
    *,
    public: bool = False,
    base: str | None = None,
    replace: bool = False,
    dry_run: bool = False,
) -> PushResult:
    upload.require_name(repository, "REPO")
    if base:
        upload.require_name(base, "--base")
    path = path.expanduser()
    if report.survey(path).sizes:
        packed = parcel.of_export(path, repository, base)
    else:
        _refuse_near_exports(path)
        run = finished.result_in_use(path)
        if not path.exists():
            raise InputError(f"{path} does not exist. Name the run, or another of its results.")
        is_merge = path.resolve() == run.merged.resolve()
        packed = parcel.of_run(run, is_merge, repository, base)
    for warning in packed.warnings:
        reporter.warn(warning)
    if packed.left_out:
        reporter.say(f"Left out, as they are not part of the model: {some(packed.left_out)}.")
    files = sorted(packed.files)
    if dry_run:
        return PushResult(packed.folder, repository, files, private=not public)
    reporter.say(f"Uploading {len(files)} files of {packed.folder}, {format_size(packed.size)}.")
    commit, private = upload.upload(packed, repository, public, replace)
    if public and private:
        reporter.warn(f"{repository} exists, and stays private. Change that in its settings.")
    return PushResult(packed.folder, repository, files, private, commit)


def _refuse_near_exports(path: Path) -> None:
    for run in map(RunFolder, path.absolute().parents[:3]):
        if path.absolute().is_relative_to(run.exports) and run.exists():
            known = ", ".join(map(str, report.folders(run))) or "none"
            raise InputError(f"{path} is not the folder of an export. The run has: {known}.")
