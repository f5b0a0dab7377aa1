"""One merge from start to end: place, write, prove, and only then let the output appear."""

import gc
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers.utils import logging

from launcher import __version__
from launcher.errors import InputError
from launcher.merging import companions, output, reference, stream, whole, writing
from launcher.merging.card import model_card
from launcher.merging.inputs import Job
from launcher.merging.placement import Placement, place
from launcher.merging.progress import progress
from launcher.merging.report import REPORT_FILE, Report, Source, Survival
from launcher.merging.skeleton import trained_tokens
from launcher.merging.tensors import create_weights

LEAST_KEPT = 0.9
MOST_ERROR = 0.5


def run(job: Job) -> Report:
    if (
        job.options.device != "cpu"
        and (torch.device(job.options.device).index or 0) >= torch.cuda.device_count()
    ):
        raise InputError(
            f"There is no device {job.options.device} here. Use cpu, or ask for a GPU."
        )
    with _quiet(), output.staged(job.output) as folder:
        report = _merge(job, folder)
        (folder / "README.md").write_text(model_card(job, report), encoding="utf-8")
        files = (path for path in sorted(folder.rglob("*")) if path.is_file())
        # The card is there to be edited.
        report.files = {
            str(p.relative_to(folder)): p.stat().st_size for p in files if p.name != "README.md"
        }
        (folder / REPORT_FILE).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return report


def _merge(job: Job, folder: Path) -> Report:
    seconds: dict[str, float] = {}
    notes = companions.check(job)
    with _timed(seconds, "merge"):
        placement = place(job)
        placement.why_not_streamed = reason = stream.why_not(placement)
        not_compared = reference.why_not_compared(job, placement)
        dtype, dtype_of = _dtypes(job, placement)
        if reason:
            if [adapter.weight for adapter in job.adapters] != [1.0]:
                raise InputError(f"These adapters cannot be weighted or combined, as {reason}.")
            notes.append(f"The whole model was loaded and merged by PEFT, as {reason}.")
            model = reference.with_adapters(job, placement)
            if not not_compared:
                expected = reference.logits(model, reference.sample(job, placement))
            merged = whole.plan(model, placement, dtype_of)
            del model
        else:
            merged = stream.Stream(placement, job.options.device).plan(dtype_of)
        targets = create_weights(folder, merged.layout, job.options)
        with progress("Merging", sum(spec.bytes for spec in merged.layout.values())) as advance:
            written = writing.write(merged, targets, advance)
        changed = sum(sums.uu > 0 for sums in written.values())
        if not changed:
            raise InputError(
                f"{' with '.join(adapter.name for adapter in job.adapters)} changes nothing in the "
                "base. It was probably saved before training or without its trained values (lora_B "
                "is zero at the start), or the learning rate was 0."
            )
        notes += companions.write(job, placement, merged, dtype, folder)
    # The probes and the measures of rounding ran inside the merge, spread over its threads.
    seconds["probe"] = sum(merged.probe_seconds) / (1 if merged.heavy else writing.workers())
    seconds["merge"] -= seconds["probe"]
    with _timed(seconds, "read_back"):
        writing.read_back(folder, merged, written)
    logits = None
    if not not_compared:
        with _timed(seconds, "logits"):
            if not reason:
                inputs = reference.sample(job, placement)
                expected = reference.logits(reference.with_adapters(job, placement), inputs)
                # PEFT's model refers to itself, and would stay beside the next one.
                gc.collect()
            logits = reference.compare(job, placement, folder, merged, expected)
    survival = writing.survival(written)
    reasons = {
        "probe": reason and "the merge did not stream",
        "read_back": None,
        "logits": not_compared,
    }
    if not_compared and [adapter.weight for adapter in job.adapters] != [1.0]:
        reasons["weighted_sum"] = "the probes see each adapter alone, and only logits see the sum"
    return Report.model_validate(
        {
            "launcher_version": __version__,
            "fingerprint": job.fingerprint,
            "base": job.base.name,
            "revision": job.base.revision,
            "adapters": [
                Source(name=a.name, type=a.config["peft_type"], weight=a.weight)
                for a in job.adapters
            ],
            "options": job.options.model_dump(mode="json", exclude={"slurm"}),
            "streamed": not reason,
            "dtype": dtype,
            "tensors": len(written),
            "changed": changed,
            "untied": merged.untied,
            "survival": survival,
            "checks": [check for check, why_not in reasons.items() if not why_not],
            "not_checked": {check: why_not for check, why_not in reasons.items() if why_not},
            "logits": logits,
            "warnings": [*notes, *_unsaved_rows(placement), *_rounding_loss(survival, dtype)],
            "seconds": {name: round(value, 3) for name, value in seconds.items()},
        }
    )


def _dtypes(
    job: Job, placement: Placement
) -> tuple[str, Callable[[str, torch.dtype | None], torch.dtype]]:
    """The output's main dtype, and that of each tensor from its name and its dtype in the base."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in placement.base.stored.values():
        sizes[tensor.dtype] += torch.Size(tensor.shape).numel() * tensor.dtype.is_floating_point
    auto = job.options.dtype == "auto"
    main = sizes.most_common(1)[0][0] if auto else getattr(torch, job.options.dtype)
    delicate = placement.base.model._keep_in_fp32_modules_strict or ()

    def dtype_of(name: str, stored: torch.dtype | None) -> torch.dtype:
        if stored and (auto or not stored.is_floating_point):
            return stored
        return torch.float32 if any(part in name for part in delicate) else main

    return str(main).removeprefix("torch."), dtype_of


def _unsaved_rows(placement: Placement) -> Iterator[str]:
    base = placement.base
    trained = {token for a in placement.adapters for token in trained_tokens(a.files)}
    for name, _ in base.model.named_parameters():
        source = base.source(name)
        if not source or base.holds(name) or any(name in a.replaced for a in placement.adapters):
            continue
        rows = set(range(source.shape[0], base.shapes[name][0]))
        if rows := rows - (trained if any(name in a.layers for a in placement.adapters) else set()):
            yield (
                f"The adapter does not hold {len(rows)} new rows of {name}. They start from the "
                "mean of the base's rows, which may not be what training had."
            )


def _rounding_loss(survival: Survival, dtype: str) -> Iterator[str]:
    if survival.kept < LEAST_KEPT or survival.error > MOST_ERROR:
        finer = ", or --dtype float16 at the same size" if dtype == "bfloat16" else ""
        yield (
            f"The update is small beside the steps of {dtype}: rounding kept {survival.kept:.0%} "
            f"of it, with an error of {survival.error:.0%} of its size. Merge with --dtype float32"
            f"{finer} (merge.dtype in a run), and load it in that dtype; or serve the adapter "
            "unmerged."
        )


@contextmanager
def _timed(seconds: dict[str, float], name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    seconds[name] = time.perf_counter() - started


@contextmanager
def _quiet() -> Iterator[None]:
    """The libraries warn of ties and new heads, which are dealt with here and reported."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
