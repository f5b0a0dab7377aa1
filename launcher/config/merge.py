"""The `merge:` section."""

from launcher.config.fields import Section
from launcher.config.slurm import Resources


class Merge(Section):
    """How the adapter is folded into its base."""

    slurm: Resources | None = None
    """The merge job's own resources. It takes the rest from `slurm:`, but for the GPUs and sizes."""
