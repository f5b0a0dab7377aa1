"""The server's step along the clients' mean change.

FedAvgM is that of Hsu et al. 2019. FedAdam and FedYogi are Algorithm 2 of Reddi et al. 2021, which
has no bias correction.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from launcher.config.federated import FederatedConfig

Tensors = dict[str, Tensor]


def step(
    settings: FederatedConfig, keys: Iterable[str], before: Tensors, mean: Tensors, state: Tensors
) -> tuple[Tensors, Tensors]:
    """The next adapter, and the moments of each of its `keys`. The first `state` is empty."""
    adapter, moments = dict(mean), {}
    for key in keys:
        weight, known = before[key].double(), state[key].double() if key in state else None
        direction, own = _direction(settings, mean[key].double() - weight, known)
        adapter[key] = (weight + settings.server_rate * direction).to(before[key].dtype)
        moments[key] = torch.stack(own).float()
    return adapter, moments


def _direction(
    settings: FederatedConfig, change: Tensor, moments: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    (beta1, beta2), tau = settings.server_betas, settings.server_epsilon
    first = torch.zeros_like(change) if moments is None else moments[0]
    if settings.aggregation == "fedavgm":
        first = beta1 * first + change
        return first, [first]
    second, square = torch.full_like(change, tau**2) if moments is None else moments[1], change**2
    first = beta1 * first + (1 - beta1) * change
    if settings.aggregation == "fedadam":
        second = beta2 * second + (1 - beta2) * square
    else:
        second = second - (1 - beta2) * square * (second - square).sign()
    return first / (second.sqrt() + tau), [first, second]
