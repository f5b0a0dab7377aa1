"""Putting a merge in its place, so that a kill or a full disk leaves the earlier one whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher import atomic, manifest
from launcher.artifacts.damage import is_weights
from launcher.merging import replacing
from launcher.merging.inputs import MergeJob
from launcher.merging.report import KIND, REPORT_FILE, survey
from launcher.migrations import merges
from launcher.swapping import Place

_BLOCK = 2**24


def place(output: Path) -> Place:
    return Place(output, "merge", survey, is_weights)


@contextmanager
def staged(job: MergeJob) -> Iterator[Path]:
    """Yield a hidden folder, which takes the place of the output if the block succeeds."""
    # Taken first, so that an input which is edited during the merge leaves it out of date.
    about = {"fingerprint": job.fingerprint, "weights": job.weights_fingerprint}
    with (output := place(job.output)).partial() as partial:
        yield partial
        written = output.seal(partial, KIND, about)
        # Asked again, for the merge may have taken an hour.
        decision = replacing.decide(job)
        if decision.restore and _fits(partial, written, decision):
            _restore(partial, written, job.output, decision.restore)
        else:
            output.swap(partial, replacing.removable(job))


def _fits(partial: Path, written: manifest.Manifest, decision: replacing.Decision) -> bool:
    """The shards must be the same, and a file that was cut short the start of the new one."""
    found = decision.found
    return (
        set(filter(is_weights, found.sizes)) == set(filter(is_weights, written.files))
        and all(name in written.files for name in decision.restore)
        and (found.hashed or all(written.files[n].size == found.sizes[n] for n in decision.restore))
        and all(_starts_with(partial / name, found.folder / name) for name in decision.cut)
    )


def _starts_with(whole: Path, start: Path) -> bool:
    with whole.open("rb") as one, start.open("rb") as other:
        return all(one.read(len(part)) == part for part in iter(lambda: other.read(_BLOCK), b""))


def _restore(partial: Path, written: manifest.Manifest, output: Path, names: list[str]) -> None:
    # The manifest comes first. After a kill, the files that did not follow still count as lost.
    if listed := manifest.read(output):
        listed.files |= {name: written.files[name] for name in names}
        manifest.store(output, listed)
    else:
        merges.backdate([partial / name for name in names], output / REPORT_FILE)
    for name in names:
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (partial / name).replace(output / name)
    atomic.sync(output)
