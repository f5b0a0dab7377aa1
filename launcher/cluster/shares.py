"""One run's part of a job in which several train side by side."""

import os
from dataclasses import dataclass

from launcher.cluster.topology import allocated_cpus
from launcher.config.slurm import Resources

_OWN_GPUS = "LAUNCHER_OWN_GPUS"
_VISIBLE_GPUS = ("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Share:
    number: int = 0
    of: int = 1

    @property
    def cpus(self) -> int:
        return allocated_cpus() // self.of

    def srun_options(self, resources: Resources) -> list[str]:
        """A step takes all of its job unless it asks for less, and the next would wait for it."""
        if self.of == 1:
            return []
        options = ["--exact"]
        if not {"SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU"} & set(os.environ):
            # A step that asks for 0 may use the job's memory, and keeps it from no other.
            options.append(f"--mem={int(os.environ.get('SLURM_MEM_PER_NODE', 0)) // self.of}M")
        gpus = ":".join(filter(None, [resources.gpu_type, str(resources.gpus_per_node)]))
        if resources.gpus_per_node and resources.gpu_request != "none":
            by_gres = resources.gpu_request == "gres"
            options.append(f"--gres=gpu:{gpus}" if by_gres else f"--gpus-per-node={gpus}")
        return options

    def variables(self, resources: Resources) -> dict[str, str]:
        """Where Slurm does not count the GPUs, it does not deal them out either."""
        if self.of == 1 or resources.gpu_request != "none" or not (each := resources.gpus_per_node):
            return {}
        return {_OWN_GPUS: ",".join(str(self.number * each + n) for n in range(each))}


WHOLE = Share()


def hide_others_gpus() -> None:
    """In a rank, since Slurm and a site's task prolog set these variables anew for each step."""
    if own := os.environ.pop(_OWN_GPUS, None):
        name = next(filter(os.environ.get, _VISIBLE_GPUS), "CUDA_VISIBLE_DEVICES")
        if listed := os.environ.get(name):
            gpus = enumerate(listed.split(","))
            own = ",".join(gpu for place, gpu in gpus if str(place) in own.split(","))
        os.environ[name] = own
