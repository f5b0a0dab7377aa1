# LUMI-G: nodes with four MI250X, which are eight GPUs of 64 GB. This file was not run there.
#
# From the user guide (github.com/Lumi-supercomputer/lumi-userguide, October 2024) and the AI guide
# (github.com/Lumi-supercomputer/LUMI-AI-Guide, May 2026).
asks:
  slurm.account: your project, such as project_465000001
  site.image: a .sif file with ROCm's torch and the launcher, built on one of /appl/local/laifs/containers
slurm:
  partition: standard-g  # Whole nodes. For fewer than eight GPUs, use small-g.
  time: 4h  # At most 2 days.
  gpus_per_node: 8
  gpu_request: gpus-per-node
  gpu_memory: 64G
  cpus_per_task: 7  # The system keeps 8 of the 64 cores.
  sbatch: {mem-per-gpu: 60G}
  interface: hsn
  python: [singularity, run, "{site.image}", python]
  setup:
    - module use /appl/local/laifs/modules
    - module load lumi-aif-singularity-bindings
    - export MIOPEN_USER_DB_PATH="/tmp/$USER-miopen-$SLURM_JOB_ID"
    - export MIOPEN_CUSTOM_CACHE_DIR="$MIOPEN_USER_DB_PATH"
  # For a project without CPU hours, set `side_jobs: inline`.
  side_jobs: {partition: small}
