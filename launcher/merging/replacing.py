"""What a merge may do to its output: skip it, restore lost files, replace it, or nothing.

It deletes only files that a merge wrote and nobody has changed. `--replace` adds changed weights.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path

from launcher.artifacts.damage import CARD, is_cut_short, is_weights
from launcher.artifacts.files import weight_files
from launcher.errors import InputError
from launcher.manifest import Survey
from launcher.merging.inputs import MergeJob, result_fingerprint, some
from launcher.merging.report import REPORT_FILE, MergeReport, read, survey
from launcher.migrations import merges
from launcher.runs import length
from launcher.runs.folder import RunFolder


@dataclass(frozen=True)
class Decision:
    """With neither `done` nor `restore`, the whole output is written."""

    found: Survey
    done: MergeReport | None = None
    restore: list[str] = field(default_factory=list)
    """The files that this very merge has lost. All others in the folder stay as they are."""
    cut: list[str] = field(default_factory=list)
    """Those of them that are still there in part."""


def decide(job: MergeJob) -> Decision:
    """Refuses an output that must not be written."""
    _protect_inputs(job)
    found, report = _survey(job.output, job.stage_of), read(job.output)
    if _is_the_same(job, found, report):
        decision = _of_the_same(job, found)
    else:
        removable(job, found)
        decision = Decision(found)
    if not decision.done:
        _require_writable(job.output, job.stage_of)
    return decision


def decide_untrained(run: RunFolder) -> None:
    """For a run whose adapter is still to come, so that any merge there will be replaced."""
    found = _survey(output := run.merged.resolve(), run)
    _refuse(found, found.foreign, found.changed, run)
    if found.sizes and not _is_from(run, found):
        raise _of_others(output, run)
    _require_writable(output, run)


def removable(job: MergeJob, found: Survey | None = None) -> list[str]:
    """The files that go if the whole output is replaced. Refuses if it holds anything else."""
    found, run = found or survey(job.output), job.stage_of
    given_up = _given_up(job, found)
    _refuse(found, found.foreign, [name for name in found.changed if name not in given_up], run)
    if not found.sizes:
        return []
    if run and found.about.get("weights") != job.weights_fingerprint and not _is_from(run, found):
        raise _of_others(job.output, run)
    if not (run or job.replace):
        same = found.about["fingerprint"] == job.fingerprint and job.options.compare
        state = "was made without --compare" if same else "holds a merge of other inputs or options"
        if (report := read(job.output)) and _lost_the_update(job, report):
            state = f"holds a {report.dtype} merge that kept only {report.survival.figures()}"
        raise InputError(
            f"{job.output} exists, and {state}. Choose another --output, or add --replace: it "
            "goes only once the new merge is checked."
        )
    if Path.cwd().is_relative_to(job.output):
        raise InputError(f"{job.output} holds the working directory, so it is not replaced.")
    return [*found.untouched, *given_up]


def _is_the_same(job: MergeJob, found: Survey, report: MergeReport | None) -> bool:
    # Without checksums nothing proves that the weights are sound, so --replace writes them anew.
    if not found.sizes or (job.replace and not found.hashed):
        return False
    if job.options.compare and not (report and (report.logits or report.options.get("compare"))):
        return False
    if report and _lost_the_update(job, report):
        return False
    same = found.about.get("fingerprint") == job.fingerprint
    return same or (not found.hashed and _is_earlier_merge_of(job, found))


def _lost_the_update(job: MergeJob, report: MergeReport) -> bool:
    """Under earlier releases, `auto` kept the base's dtype whatever that cost."""
    return job.options.dtype == report.options.get("dtype") == "auto" and report.survival.is_poor


def _of_the_same(job: MergeJob, found: Survey) -> Decision:
    folder = found.folder
    weights = filter(is_weights, _plain_files(found, found.changed)) if job.stage_of else ()
    cut = [name for name in weights if is_cut_short(folder / name, found.sizes[name])]
    # A file of its full length has not lost its end, but something else.
    cut = [name for name in cut if (folder / name).stat().st_size < found.sizes[name]]
    lost = [name for name in (*found.missing, *cut, *_given_up(job, found)) if name != CARD]
    places = {str(place) for name in lost for place in (Path(name), *Path(name).parents)}
    in_the_way = [name for name in found.foreign if name in places]
    _refuse(found, in_the_way, [n for n in found.changed if n not in (*lost, CARD)], job.stage_of)
    return Decision(found, None if lost else read(folder), lost, cut)


def _given_up(job: MergeJob, found: Survey) -> list[str]:
    """The changed files that --replace takes for damaged, as nobody edits them by hand."""
    changed = _plain_files(found, found.changed) if job.replace else []
    return [name for name in changed if _is_never_edited(name)]


def _is_never_edited(name: str) -> bool:
    return is_weights(name) or name == REPORT_FILE


def _plain_files(found: Survey, names: list[str]) -> list[str]:
    return [n for n in names if n not in found.foreign and (found.folder / n).is_file()]


def _is_from(run: RunFolder, found: Survey) -> bool:
    report = read(found.folder)
    folders = [Path(adapter.name) for adapter in report.adapters] if report else []
    if folders and all(folder.is_relative_to(run.path.resolve()) for folder in folders):
        return True
    # A copied run knows its merge by the weights. Behind a link, that may be the original's.
    own = (*length.earlier_weights(run), result_fingerprint(run))
    if found.about.get("weights", "") in own and not run.merged.is_symlink():
        return True
    # Only a manifest tells a run that was moved from another one.
    moved = [folder.name for folder in folders] == [run.adapter.name]
    return moved and not found.hashed and not run.merged.is_symlink()


def _survey(output: Path, run: RunFolder | None) -> Survey:
    if os.path.lexists(output) and not output.is_dir():
        raise InputError(f"{output} is a file. {_elsewhere(run)}")
    return survey(output)


def _require_writable(output: Path, run: RunFolder | None) -> None:
    parent = next(folder for folder in output.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"{parent} is not a folder that you can write to. {_elsewhere(run)}")


def _refuse(found: Survey, foreign: list[str], changed: list[str], run: RunFolder | None) -> None:
    problems, folder = [], found.folder
    other_way = "set merge=false" if run else "choose another --output"
    if foreign:
        behind = f", which {run.merged} links to," if run and run.merged.is_symlink() else ""
        problems.append(
            f"{folder}{behind} holds {some(foreign)}, which no merge wrote, so it is not replaced. "
            f"Move that away, or {other_way}."
        )
    changed = [name for name in changed if name not in foreign]
    if edited := [name for name in changed if not _is_never_edited(name)]:
        problems.append(
            f"{folder}: {some(edited)} changed after the merge, by an edit or by damage, and is "
            f"not overwritten. To have it written again, move it away or delete it; or {other_way}."
        )
    if damaged := [name for name in changed if _is_never_edited(name)]:
        command = f"`merge {run.path} --replace`" if run else "--replace"
        problems.append(
            f"{folder} is not a finished merge: {some(damaged)} no longer holds what was written. "
            f"If that is damage, {command} writes it again."
        )
    if problems:
        raise InputError(*problems)


def _of_others(output: Path, run: RunFolder) -> InputError:
    return InputError(f"{output} holds a merge that is not of {run.path}. {_elsewhere(run)}")


def _elsewhere(run: RunFolder | None) -> str:
    return f"Move {run.merged} away, or set merge=false." if run else "Choose another --output."


def _protect_inputs(job: MergeJob) -> None:
    inputs = {job.base.path: "the base"} | {a.folder: "the adapter" for a in job.adapters}
    # A folder of links is only as safe as what they point to.
    inputs |= dict.fromkeys(weight_files(job.base.path), "the base")
    inputs |= {adapter.weights: "the adapter" for adapter in job.adapters}
    inputs |= {a.run.checkpoints: "the run's checkpoints" for a in job.adapters if a.run}
    for path, what in inputs.items():
        if path.resolve().is_relative_to(job.output) or job.output.is_relative_to(path.resolve()):
            raise InputError(
                f"The output {job.output} would write over or into {what}, {path}. "
                f"{_elsewhere(job.stage_of)}"
            )


def earlier_fingerprint(job: MergeJob) -> str:
    adapters = ((one.weight, one.config_file, one.weights) for one in job.adapters)
    return merges.fingerprint(job.base.fingerprint, job.options, adapters)


def _is_earlier_merge_of(job: MergeJob, found: Survey) -> bool:
    same = found.about.get("fingerprint") == earlier_fingerprint(job)
    return same and merges.has_copies(found, job.copies, job.left_behind)
