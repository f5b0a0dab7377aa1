"""The `federated:` section."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from launcher.config.fields import Section

OVER_CLIENTS = ("client_mean_", "client_worst_", "client_std_")
"""Before a metric's name, these name its mean, worst value and spread over the clients."""
SERVER_KEYS = ("server_learning_rate", "server_betas", "server_epsilon")
_SERVER_RATES = {"fedavgm": 1.0, "fedadam": 1e-2, "fedyogi": 1e-2}


def directions(metrics: Mapping[str, bool]) -> dict[str, bool]:
    """Whether higher is better, of the figures over clients that these metrics give."""
    mean, worst, spread = OVER_CLIENTS
    found = {prefix + name: up for name, up in metrics.items() for prefix in (mean, worst)}
    return found | {spread + name: False for name in metrics}


class FederatedConfig(Section):
    """Simulated federation: each file of `data.train` is a client. It gives no privacy."""

    rounds: PositiveInt = 10
    """The number of rounds. In each, clients are sampled and trained, and their adapters are
    aggregated."""
    client_fraction: float = Field(default=1.0, gt=0, le=1)
    """The fraction of the clients that train in a round. Their number is rounded down, but is at
    least one."""
    local_epochs: PositiveFloat | None = None
    """The number of passes that a client makes over its rows in a round. It is 1 if `train.steps`
    is left out too."""
    local_eval_size: int | float = 0
    """The fraction (0.1) or number (5) of its rows that a client holds out. The rounds are scored
    on them, client by client."""
    local_keep_best: bool = True
    """Whether a client that holds out rows returns its best step on them, and not its last."""
    score_clients_every: NonNegativeInt = 1
    """The number of rounds between scorings of every client. The start and the last round always
    have one, and with 0 only they do."""
    schedule: Literal["constant", "linear", "cosine"] | None = None
    """How the clients' learning rate decays from round to round. It takes the place of
    `train.schedule`, which starts again in each round."""
    aggregation: Literal[
        "fedavg", "fedavgm", "fedadam", "fedyogi", "ffa", "svd", "centralized", "local"
    ] = "fedavg"
    """How the clients' adapters [become the next global one](federated.md#aggregation).
    `centralized` and `local` are the baselines: all rows in one place, and each client alone."""
    server_learning_rate: PositiveFloat | None = None
    """The server's step size. The default is 1 for `fedavgm`, and 0.01 for `fedadam` and
    `fedyogi`."""
    server_betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(
        default=[0.9, 0.99], min_length=2, max_length=2
    )
    """The decay rates of the server's two moments. The first is the momentum of `fedavgm`."""
    server_epsilon: PositiveFloat = 1e-3
    """The term that `fedadam` and `fedyogi` add to their denominator (tau)."""
    proximal_mu: NonNegativeFloat = 0.0
    """FedProx's coefficient. `mu / 2` times the squared distance from the global adapter is added
    to the loss."""
    client_ranks: dict[str, PositiveInt] = Field(default_factory=dict)
    """With `svd`, LoRA ranks below `adapter.r` for some clients, such as `{0: 4, 3: 8}`."""
    leave_out_non_finite: bool = False
    """If a client's loss or update is not finite, leave it out of that round and do not fail the
    run."""
    fedit_layout: bool = False
    """Also write every adapter to `fedit/`, with the paths and format that FedIT's scripts
    expect."""

    @property
    def has_server_optimizer(self) -> bool:
        return self.aggregation in _SERVER_RATES

    @property
    def server_rate(self) -> float:
        return self.server_learning_rate or _SERVER_RATES[self.aggregation]

    @property
    def is_pooled(self) -> bool:
        return self.aggregation == "centralized"

    @property
    def is_baseline(self) -> bool:
        return self.is_pooled or self.aggregation == "local"

    @field_validator("local_eval_size", mode="before")
    @classmethod
    def _share_or_number(cls, value: Any) -> Any:
        if value is None:
            return 0
        if not ((type(value) is int and value >= 0) or (type(value) is float and 0 <= value < 1)):
            raise ValueError("must be a share between 0 and 1, or a whole number of rows")
        return value

    @field_validator("client_ranks", mode="before")
    @classmethod
    def _ids_as_text(cls, value: Any) -> Any:
        return {str(key): rank for key, rank in value.items()} if isinstance(value, dict) else value
