"""The most FLOPs per second that a GPU can do, by its name in torch or in Slurm."""

import re

_TERAFLOPS: dict[str, tuple[float, float | None]] = {
    "t4": (65, 8.1),
    "v100": (125, 15.7),
    "v100 pcie": (112, 14),
    "v100s": (130, 16.4),
    "a10": (125, 31.2),
    "a30": (165, None),
    "a40": (149.7, 37.4),
    "a6000": (154.8, 38.7),
    "a100": (312, 19.5),
    "a800": (312, 19.5),
    "4090": (165.2, 82.6),
    "l4": (121, 30.3),
    "l40": (181, 90.5),
    "l40s": (362, None),
    "h20": (148, None),
    "h100": (989.4, 66.9),
    "h100 nvl": (835, None),
    "h100 pcie": (756, 51.2),
    "h200": (989.4, 66.9),
    "h200 nvl": (835, None),
    "gh200": (989.4, 66.9),
    "b200": (2250, None),
    "gb200": (2500, None),
    # Each half of an MI250 or MI250X is a device of its own.
    "mi250": (181, 45.3),
    "mi250x": (191.5, None),
    "mi300x": (1307, 163.4),
    "mi325x": (1307, 163.4),
    "mi350x": (2300, None),
    "mi355x": (2500, None),
}
"""In half precision with float32 sums, and in float32 without TF32, where that is known. They are
for dense matrices: NVIDIA's data sheets often print twice as much, for sparse ones."""
_NOT_THE_WHOLE_CHIP = r"mig|laptop|\d+[qc]"
"""Words in the names of slices, such as `GRID A100-10C`, and of lesser kin."""


def peak_flops(name: str, half_precision: bool) -> float | None:
    """None for a device that is not listed. A name that leaves the board open is taken for SXM."""
    words = re.findall(r"[a-z0-9]+", name.lower().replace("rtx", " "))
    sliced = re.search(r"\dg[._]\d+gb", name.lower())
    if sliced or any(re.fullmatch(_NOT_THE_WHOLE_CHIP, word) for word in words):
        return None
    matches = [known for known in _TERAFLOPS if set(known.split()) <= set(words)]
    teraflops = _TERAFLOPS[max(matches, key=len)][not half_precision] if matches else None
    return teraflops and teraflops * 1e12
