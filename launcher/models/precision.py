"""Computing in the base's dtype, with an adapter that is float32."""

import torch


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # Cached casts would outlive the gathered weights that they were made of.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)
