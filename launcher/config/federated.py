"""The `federated:` section."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from launcher.config.fields import Section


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
    """The fraction (0.1) or number (5) of its rows that a client holds out, to pick its best
    step."""
    aggregation: Literal["fedavg", "ffa", "svd"] = "fedavg"
    """How the clients' LoRA matrices are combined: `fedavg` averages A and B separately, `ffa`
    freezes A and averages B, and `svd` averages the products."""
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
