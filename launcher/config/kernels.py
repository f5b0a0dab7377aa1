"""The values of `engine.kernels`."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator

from launcher.config.fields import Reference
from launcher.errors import did_you_mean
from launcher.plugins import is_reference

KEY = "engine.kernels"
KernelName = Literal["experts", "lora", "mlp", "rms_norm", "rope", "attention"]
KERNEL_NAMES: tuple[str, ...] = get_args(KernelName)
"""In the order of `auto`."""


def _known(value: Any) -> Any:
    if value in ("auto", "none"):
        return value
    if not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
        raise ValueError("must be auto, none, or a list such as [lora, rms_norm]")
    for name in value:
        if name not in KERNEL_NAMES and not is_reference(name):
            raise ValueError(
                f"there is no kernel {name}. Name some of {', '.join(KERNEL_NAMES)}, or your own "
                f"as file.py:name.{did_you_mean(name, KERNEL_NAMES)}"
            )
        if value.count(name) > 1:
            raise ValueError(f"names {name} twice")
    return value


KernelChoice = Annotated[
    Literal["auto", "none"] | list[KernelName | Reference], BeforeValidator(_known)
]
