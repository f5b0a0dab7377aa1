"""One merge from start to end: place, write, verify, and only then let the output appear."""

import gc
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers.utils import logging

from launcher import imports
from launcher.artifacts import quantization
from launcher.artifacts.files import weight_files
from launcher.compat import needless
from launcher.compat.transformers import float32_modules, never_asking_for_trust
from launcher.errors import InputError, is_out_of_room
from launcher.merging import (
    companions,
    configs,
    loading,
    output,
    reference,
    rounding,
    stream,
    whole,
    writing,
)
from launcher.merging.archives import add_checksums
from launcher.merging.card import model_card
from launcher.merging.inputs import MergeJob
from launcher.merging.placement import Placement, place
from launcher.merging.progress import progress
from launcher.merging.report import REPORT_FILE, MergedAdapter, MergeReport, Widened
from launcher.merging.tensors import Spec, create_weights
from launcher.models.dequantizing import QuantizedTensor
from launcher.version import __version__


def run(job: MergeJob) -> MergeReport:
    if (
        job.options.device != "cpu"
        and (torch.device(job.options.device).index or 0) >= torch.cuda.device_count()
    ):
        raise InputError(
            f"There is no device {job.options.device} here. Use cpu, or ask for a GPU."
        )
    # A model's own code may load more without saying whether to trust it. Nobody is to be asked.
    with _quiet(), never_asking_for_trust(), output.staged(job) as folder:
        with needless.without_bitsandbytes():
            report = _merge(job, folder)
        (folder / "README.md").write_text(model_card(job, report, folder), encoding="utf-8")
        files = (path for path in sorted(folder.rglob("*")) if path.is_file())
        report.files = {
            str(p.relative_to(folder)): p.stat().st_size for p in files if p.name != "README.md"
        }
        (folder / REPORT_FILE).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return report


def _merge(job: MergeJob, folder: Path) -> MergeReport:
    seconds: dict[str, float] = {}
    notes = []
    with _timed(seconds, "merge"):
        # The libraries put off a fifth of their imports until a model is built.
        with imports.quickly():
            placement = place(job)
        companions.write(job, placement, folder)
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
            merged = whole.plan(model, placement, dtype_of, folder)
            del model
        else:
            merged = stream.Stream(placement, job.options.device).plan(dtype_of)
        written, widened = _write_keeping_the_update(job, placement, merged, dtype, folder)
        dtype = "float32" if widened else dtype
        changed = _changed(written)
        if not changed:
            raise InputError(
                f"{' with '.join(adapter.name for adapter in job.adapters)} changes nothing in the "
                "base. It was probably saved before training or without its trained values (lora_B "
                "is zero at the start), or the learning rate was 0."
            )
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
        "load": None,
        "probe": reason and "the merge did not stream",
        "read_back": None,
        "logits": not_compared,
    }
    if not_compared and job.weighted:
        reasons["weighted_sum"] = "the probes see each adapter alone, and only logits see the sum"
    return MergeReport.model_validate(
        {
            "launcher_version": __version__,
            "fingerprint": job.fingerprint,
            "base": job.base.name,
            "revision": job.base.revision,
            "adapters": [
                MergedAdapter(name=a.name, type=a.config["peft_type"], weight=a.weight)
                for a in job.adapters
            ],
            "options": job.options.model_dump(mode="json", exclude={"slurm"}),
            "streamed": not reason,
            "dtype": dtype,
            "widened": widened,
            "tensors": len(written),
            "changed": len(changed),
            "untied": merged.untied,
            "survival": survival,
            "checks": [check for check, why_not in reasons.items() if not why_not],
            "not_checked": {check: why_not for check, why_not in reasons.items() if why_not},
            "logits": logits,
            "warnings": [*notes, *rounding.warnings(survival, dtype)],
            "seconds": {name: round(value, 3) for name, value in seconds.items()},
        }
    )


def _write_keeping_the_update(
    job: MergeJob, placement: Placement, merged: writing.Merged, dtype: str, folder: Path
) -> tuple[dict[str, writing.Written], Widened | None]:
    """`auto` leaves the base's dtype for float32 if rounding would lose the update."""
    if job.options.dtype != "auto":
        return _write(job, placement, merged, dtype, folder), None
    narrow = {spec.dtype for spec in merged.layout.values()} & {torch.bfloat16, torch.float16}

    def verdict(changed: list[rounding.Sums], sampled: bool) -> Widened | None:
        if not changed or not (survival := rounding.survival(changed)).is_poor:
            return None
        name = str(merged.layout[survival.worst_tensor].dtype).removeprefix("torch.")
        return Widened(base_dtype=name, survival=survival, sampled=sampled)

    if not (widened := verdict(writing.sample(merged) if narrow else [], sampled=True)):
        # transformers loads in the config's dtype, so a 16-bit one there would round after all.
        stated = getattr(placement.config.dtype, "itemsize", 4)
        misstated = dtype == "float32" and stated < 4
        restated = misstated or quantization.stored_as(job.base.path)
        written = _write(job, placement, merged, dtype if restated else None, folder)
        if not (widened := verdict(_changed(written), sampled=False)):
            return written, None
        for path in [*weight_files(folder), *folder.glob("*.index.json")]:
            path.unlink()
    for key, spec in merged.layout.items():
        if spec.dtype in narrow:
            merged.layout[key] = Spec(torch.float32, spec.shape)
    try:
        return _write(job, placement, merged, "float32", folder), widened
    except OSError as error:
        if is_out_of_room(error):
            error.strerror = f"{error.strerror}. It is float32, as {widened.reason()}"
        raise


def _write(
    job: MergeJob, placement: Placement, merged: writing.Merged, dtype: str | None, folder: Path
) -> dict[str, writing.Written]:
    """config.json and the weights. Without a `dtype`, the config keeps the base's."""
    config = configs.model_config(job, placement, merged, dtype)
    companions.write_json(folder / "config.json", config)
    targets = create_weights(folder, merged.layout, job.options)
    loading.check(job, placement, merged, folder)
    with progress("Merging", sum(spec.bytes for spec in merged.layout.values())) as advance:
        written = writing.write(merged, targets, advance)
    if job.options.format == "bin":
        writing.in_parallel(lambda file, _: add_checksums(file), weight_files(folder))
    return written


def _changed(written: dict[str, writing.Written]) -> list[rounding.Sums]:
    return [one.sums for one in written.values() if one.sums.uu]


def _dtypes(job: MergeJob, placement: Placement) -> tuple[str, writing.DtypeOf]:
    """The output's main dtype, and that of each tensor."""
    sizes: Counter[torch.dtype] = Counter()
    tensors = placement.base.stored.values()
    for tensor in [one for one in tensors if isinstance(one.place, QuantizedTensor)] or tensors:
        sizes[tensor.dtype] += torch.Size(tensor.shape).numel() * tensor.dtype.is_floating_point
    auto = job.options.dtype == "auto"
    main = sizes.most_common(1)[0][0] if auto else getattr(torch, job.options.dtype)
    delicate = float32_modules(placement.base.model)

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
