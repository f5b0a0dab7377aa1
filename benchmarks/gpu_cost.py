"""What a training step would cost on a GPU, against plain PEFT: counted, not measured.

    python -m benchmarks.gpu_cost [--json] [--kernels] [CASE ...]

The real code of each trainer takes 8 rows of 1,024 tokens forward and backward through a model of
full width, on fake tensors (models/hollow.py) and so without a GPU. Every kernel is listed with its
bytes and FLOPs, and timed as if it reached an H100's best rates. The times are lower bounds, so
trust only their ratios. The host, the optimizer and the exchange of gradients are left out.
"""

import argparse
import json
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils import logging

from benchmarks.counting import inductor, launches
from benchmarks.counting.cases import CASES, RANK, Case, hollow_model
from benchmarks.counting.counter import KernelCount
from benchmarks.counting.trainers import TRAINERS, adapter_dtype

ROWS, LENGTH = 8, 1024
_MIB = 2**20


@dataclass
class Counted:
    launches: list[launches.Launch]
    kept: int
    """Bytes that the forward pass leaves for the backward pass."""
    largest_kept: torch.Size
    largest_kept_bytes: int


def count(case: Case, trainer: str, layers: int, rows: int = ROWS, length: int = LENGTH) -> Counted:
    run = KernelCount(pairs=rows * length**2 / 2)
    model = hollow_model(case, layers, run, adapter_dtype(trainer, case))
    weights = {one.untyped_storage()._cdata for one in model.parameters()}
    forward = TRAINERS[trainer](model, rows, length)
    saved = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage())._cdata not in weights:
            saved.append((storage.nbytes(), tensor.shape, weakref.ref(storage)))
        return tensor

    with run.counting():
        with torch.autograd.graph.saved_tensors_hooks(note, lambda same: same):
            loss = forward()
        kept = run.live
        size, shape = max((size, shape) for size, shape, storage in saved if storage() is not None)
        loss.backward()
    return Counted(run.launches, kept, shape, size)


def cost(case: Case, trainer: str) -> dict[str, Any]:
    """Of the whole model, from one layer and from one more of each in the pattern of its layers."""
    first, more = (count(case, trainer, layers) for layers in (1, 1 + case.period))
    repeats = (case.layers - 1) / case.period
    by_kind: Counter[str] = Counter()
    by_kernel: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    for counted, weight in ((first, 1 - repeats), (more, repeats)):
        for one in counted.launches:
            by_kind.update({one.kind: weight * one.seconds * 1e3})
            by_kernel.update({f"{one.kind}: {one.name}": weight * one.seconds * 1e3})
            totals.update(launches=weight, moved=weight * one.moved, flops=weight * one.flops)
    return {
        "ms": by_kind.total(),
        "ms_by_kind": dict(by_kind.most_common()),
        "ms_by_kernel": dict(by_kernel.most_common()),
        "launches": round(totals["launches"]),
        "bytes_moved": round(totals["moved"]),
        "flops": round(totals["flops"]),
        "kept_bytes_per_layer": (more.kept - first.kept) // case.period,
        "largest_kept": {"shape": list(more.largest_kept), "bytes": more.largest_kept_bytes},
        "keeps_score_matrix": keeps_scores(case, trainer, more),
    }


def keeps_scores(case: Case, trainer: str, counted: Counted) -> bool:
    """Scores or a dense mask are kept if the same tokens take less room in rows half as long."""
    halved = count(case, trainer, 1 + case.period, 2 * ROWS, LENGTH // 2)
    # A byte for each pair of tokens in a row, which is more than the tables of RoPE take.
    return counted.kept - halved.kept >= ROWS * LENGTH**2 // 2


def report(names: list[str]) -> dict[str, Any]:
    cases = {name: {one: cost(CASES[name], one) for one in TRAINERS} for name in names}
    ratios = {
        f"speedup_over_{rival}": {
            name: round(costs[rival]["ms"] / costs["launcher"]["ms"], 3)
            for name, costs in cases.items()
        }
        for rival in ("plain_peft", "fused_peft")
    }
    return {
        "method": "counted, not measured",
        **ratios,
        "keeps_score_matrix": {n: c["launcher"]["keeps_score_matrix"] for n, c in cases.items()},
        "settings": {"rows": ROWS, "length": LENGTH, "labelled": 0.5, "rank": RANK},
        "assumed": {
            "matmul_flops_per_second": launches.MATMUL_FLOPS,
            "attention_flops_per_second": launches.ATTENTION_FLOPS,
            "bytes_per_second": launches.BYTES_PER_SECOND,
            "shortest_kernel_seconds": launches.SHORTEST_SECONDS,
        },
        "fused_by": inductor.BACKEND,
        "torch": torch.__version__,
        "cases": cases,
    }


def show(found: dict[str, Any], kernels: bool) -> None:
    print(f"{ROWS} rows of {LENGTH:,} tokens, {found['method']}. Fused by {found['fused_by']}.")
    for name, costs in found["cases"].items():
        plain, fused = (found[f"speedup_over_{one}_peft"][name] for one in ("plain", "fused"))
        print(f"\n{name}: {plain:.2f} times plain PEFT, {fused:.2f} times fused PEFT")
        for trainer, one in costs.items():
            kinds = ", ".join(f"{kind} {ms:.0f}" for kind, ms in one["ms_by_kind"].items())
            scores = ", with score matrices" * one["keeps_score_matrix"]
            print(
                f"  {trainer:<10} {one['ms']:5.0f} ms ({kinds}), {one['launches']:,} launches, "
                f"{one['kept_bytes_per_layer'] / _MIB:,.0f} MiB kept per layer{scores}"
            )
        for kernel, ms in costs["launcher"]["ms_by_kernel"].items():
            if kernels and ms >= 0.5:
                print(f"    {ms:6.1f} ms  {kernel}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--kernels", action="store_true", help="list the launcher's, by their time")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"unknown case {min(unknown)}. Choose from {', '.join(CASES)}.")
    logging.set_verbosity_error()
    found = report(options.cases or list(CASES))
    if options.json:
        print(json.dumps(found, indent=2))
    else:
        show(found, options.kernels)


if __name__ == "__main__":
    main()
