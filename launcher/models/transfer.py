"""Bringing a micro-batch's numbers to the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def on_device(numbers: Tensor | np.ndarray | Sequence[int], device: torch.device) -> Tensor:
    """From ordinary memory, a copy would make the host wait until the GPU has nothing to do."""
    tensor = numbers if isinstance(numbers, Tensor) else torch.from_numpy(np.array(numbers, int))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
