"""One merge from start to end: place, write, prove, and only then let the output appear."""

import gc
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers.utils import logging

from launcher import __version__, imports
from launcher.errors import InputError
from launcher.merging import companions, output, reference, rounding, stream, whole, writing
from launcher.merging.card import model_card
from launcher.merging.inputs import Job
from launcher.merging.placement import Placement, place, unsaved_rows
from launcher.merging.progress import progress
from launcher.merging.report import REPORT_FILE, Report, Source
from launcher.merging.tensors import create_weights


def run(job: Job) -> Report:
    if (
        job.options.device != "cpu"
        and (torch.device(job.options.device).index or 0) >= torch.cuda.device_count()
    ):
        raise InputError(
            f"There is no device {job.options.device} here. Use cpu, or ask for a GPU."
        )
    with _quiet(), output.staged(job) as folder:
        report = _merge(job, folder)
        (folder / "README.md").write_text(model_card(job, report), encoding="utf-8")
        files = (path for path in sorted(folder.rglob("*")) if path.is_file())
        report.files = {
            str(p.relative_to(folder)): p.stat().st_size for p in files if p.name != "README.md"
        }
        (folder / REPORT_FILE).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return report


def _merge(job: Job, folder: Path) -> Report:
    seconds: dict[str, float] = {}
    notes = companions.check(job)
    with _timed(seconds, "merge"):
        # The libraries put off a fifth of their imports until a model is built.
        with imports.quickly():
            placement = place(job)
        placement.why_not_streamed = reason = stream.why_not(placement)
        not_compared = reference.why_not_compared(job, placement)
        dtype, dtype_of = _dtypes(job, placement)
        if reason:
            if job.weighted:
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
        changed = [one.sums for one in written.values() if one.sums.uu]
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
    survival = rounding.survival(changed)
    reasons = {
        "probe": reason and "the merge did not stream",
        "read_back": None,
        "logits": not_compared,
    }
    if not_compared and job.weighted:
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
            "changed": len(changed),
            "untied": merged.untied,
            "survival": survival,
            "checks": [check for check, why_not in reasons.items() if not why_not],
            "not_checked": {check: why_not for check, why_not in reasons.items() if why_not},
            "logits": logits,
            "warnings": [*notes, *unsaved_rows(placement), *rounding.doubts(survival, dtype)],
            "seconds": {name: round(value, 3) for name, value in seconds.items()},
        }
    )


def _dtypes(job: Job, placement: Placement) -> tuple[str, writing.DtypeOf]:
    """The output's main dtype, and that of each tensor."""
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
