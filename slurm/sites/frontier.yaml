# OLCF's Frontier: nodes with four MI250X, which are eight GPUs of 64 GB. This file was not run there.
#
# From the Frontier user guide and "PyTorch on Frontier" (github.com/olcf/olcf-user-docs, July 2026).
# Install the launcher beside a ROCm build of torch that suits the `rocm` module below.
asks:
  slurm.account: your project, such as ABC123
slurm:
  partition: batch
  time: 2h  # The limit below 92 nodes. A longer run is requeued.
  gpus_per_node: 8
  gpu_request: gpus-per-node
  gpu_memory: 64G
  cpus_per_task: 7  # The system keeps 8 of the 64 cores.
  memory: 0G
  interface: hsn
  sbatch: {network: disable_rdzv_get}  # rccl-net-plugin's protocol needs it.
  setup:
    - module load PrgEnv-gnu/8.7.0 cpe/26.03
    - module load rocm/7.1.1
    - module load rccl-net-plugin craype-accel-amd-gfx90a
    - export LD_LIBRARY_PATH="$CRAY_LD_LIBRARY_PATH:$LD_LIBRARY_PATH"
    - export MIOPEN_USER_DB_PATH="/tmp/$USER-miopen" MIOPEN_CUSTOM_CACHE_DIR="/tmp/$USER-miopen"
  # A small job would take a whole node too, and the `debug` QoS allows one job at a time.
  side_jobs: inline
