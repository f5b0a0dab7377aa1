"""NCCL's place is taken by a backend that serves `cuda` alone, and sends through gloo."""

import functools

import torch.distributed as dist

BACKEND = "simulated"


def install():
    dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=["cuda"])
    dist.Backend.default_device_backend_map["cuda"] = BACKEND
    dist.init_process_group = _without_nccl(dist.init_process_group)
    # DDP times its steps with CUDA's events, for a log that no one here reads.
    dist.Logger.set_runtime_stats_and_log = lambda logger: None


def _without_nccl(init_process_group):
    @functools.wraps(init_process_group)
    def join(backend=None, *arguments, **options):
        return init_process_group(BACKEND if backend == "nccl" else backend, *arguments, **options)

    return join
