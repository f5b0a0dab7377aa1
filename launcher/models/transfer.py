"""Bringing a micro-batch's numbers to the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def on_device(numbers: np.ndarray | Sequence[int], device: torch.device) -> Tensor:
    """From ordinary memory, a copy would make the host wait until the GPU has nothing to do."""
    tensor = torch.from_numpy(np.array(numbers, np.int64))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
