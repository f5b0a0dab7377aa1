"""A `slurm:` section for the cluster at hand."""

import re

from launcher.cluster import partitions
from launcher.cluster.partitions import Offer
from launcher.config.fields import format_duration
from launcher.starter.draft import Line

_TIME = 4 * 3600
_TIME_COMMENT = "of one job; a longer run saves and is requeued"
_USUAL_NODE = 8
_SPECIAL = re.compile(r"debug|test|dev|interact|preempt|scaveng|urgent|vis|login", re.I)
_SLICE = re.compile(r"\dg\.\d+gb")
_OTHERS_SHOWN = 6


def slurm_lines(gpus: int | None = None) -> list[Line]:
    """For that many GPUs in all, by default one. Without Slurm the lines are comments."""
    wanted = gpus or 1
    if not (offers := partitions.offers()):
        each = _per_node(wanted, _USUAL_NODE)
        example = "no Slurm was found; without this section the run trains here"
        return [
            Line("slurm.partition", "gpu", example, off=True),
            Line("slurm.nodes", wanted // each, off=True),
            Line("slurm.gpus_per_node", each, off=True),
            Line("slurm.time", format_duration(_TIME), _TIME_COMMENT, off=True),
        ]
    best = max(offers, key=lambda offer: _merit(offer, wanted))
    others = list(dict.fromkeys(_described(one) for one in offers if one is not best))
    listed = ", ".join(others[:_OTHERS_SHOWN]) + ", ..." * (len(others) > _OTHERS_SHOWN)
    lines = [Line("slurm.partition", best.partition, f"also on offer: {listed}" * bool(others))]
    if best.gpus:
        each = _per_node(wanted, best.gpus)
        short = f"{best.partition} has only {best.nodes} such nodes." * (not _fits(best, wanted))
        lines += [
            Line("slurm.nodes", wanted // each, f"of {best.nodes}", todo=short),
            Line("slurm.gpus_per_node", each, f"of {best.gpus}"),
        ]
        lines += [Line("slurm.gpu_type", best.gpu_type)] if best.gpu_type else []
    else:
        todo = (
            "Slurm lists no GPUs, so this trains on CPUs. If the nodes have GPUs that Slurm does "
            "not count, uncomment the next two lines."
        )
        lines += [
            Line("slurm.gpus_per_node", _per_node(wanted, _USUAL_NODE), todo=todo, off=True),
            Line("slurm.gpu_request", "none", off=True),
        ]
    return [
        *lines,
        Line("slurm.time", format_duration(min(_TIME, best.time or _TIME)), _TIME_COMMENT),
        Line("slurm.account", "my-project", "if the cluster asks for one", off=True),
    ]


def _merit(offer: Offer, wanted: int) -> tuple[int, ...]:
    return (
        bool(offer.gpus),
        _fits(offer, wanted),
        not _SLICE.search(offer.gpu_type or ""),
        offer.is_default or not _SPECIAL.search(offer.partition),
        min(offer.time or _TIME, _TIME),
        offer.is_default,
        _per_node(wanted, offer.gpus),
        offer.nodes * max(offer.gpus, 1),
    )


def _per_node(wanted: int, most: int) -> int:
    """As many as divide the GPUs evenly among the nodes."""
    return max((count for count in range(1, most + 1) if wanted % count == 0), default=0)


def _fits(offer: Offer, wanted: int) -> bool:
    return offer.nodes * _per_node(wanted, offer.gpus) >= wanted


def _described(offer: Offer) -> str:
    has = f"{offer.gpus} x {offer.gpu_type or 'GPU'}" if offer.gpus else "no GPUs"
    return f"{offer.partition} ({has})"
