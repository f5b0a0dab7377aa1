"""Uploading a result, from the machine on which the command is given."""

from pathlib import Path

from launcher.api.reporting import Reporter
from launcher.api.results import PushResult
from launcher.api.workflows import finished
from launcher.config.fields import format_size
from launcher.exporting import report
from launcher.merging.inputs import some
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
        run = finished.result_in_use(path)
        is_merge = path.absolute().resolve() == run.merged.resolve()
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
