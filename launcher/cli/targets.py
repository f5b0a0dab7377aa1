"""The plan's lines on what is adapted, and what is not."""

from collections import defaultdict
from collections.abc import Iterator

from launcher.runs.targets import Reason, Targets

_WHY: dict[Reason, str] = {
    "experts": "routed experts",
    "router": "routers",
    "indexer": "the sparse attention's indexer",
    "tower": "towers, which text never reaches",
    "no_gradient": "modules that would never learn",
    "unsupported": "modules that PEFT cannot adapt",
}


def lines(targets: Targets, parameters: int, continued: bool) -> Iterator[tuple[str, str]]:
    yield "Adapts", _listed(targets.adapted)
    for part in targets.left_out:
        text = f"{_WHY[part.reason]}: {_listed(part.modules)}"
        if part.reason == "experts":
            text += f". They hold {part.parameters / parameters:.0%} of the parameters"
            text += "." if continued else "; `adapter.experts: true` adapts them."
        yield "Leaves", text


def _listed(counts: dict[str, int]) -> str:
    """Such as `self_attn.{q_proj, v_proj} x 32`."""
    groups = defaultdict(list)
    for name, count in counts.items():
        parent, dot, own = name.rpartition(".")
        groups[parent + dot, count].append(own)
    return ", ".join(
        parent
        + (f"{{{', '.join(names)}}}" if len(names) > 1 else names[0])
        + (f" x {count:,}" if count > 1 else "")
        for (parent, count), names in groups.items()
    )
