"""Computing in the base's dtype, with an adapter that is float32."""

import torch


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # Cached casts would outlive the gathered weights that they were made of.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def rounding(dtype: torch.dtype) -> float:
    """The relative distance within which two ways through a model count as the same."""
    return 1e-4 if dtype == torch.float32 else 5e-2
