# CSCS's Alps (Clariden and Daint): nodes with four GH200s. This file was not run there.
#
# From the pages on Clariden, Daint, Slurm and PyTorch in github.com/eth-cscs/cscs-docs (August 2026).
# The EDF must mount the folders of the run, and turn on the aws_ofi_nccl hook.
asks:
  slurm.account: your project, such as g123
  site.edf: the environment definition file (.toml) of an image with torch and the launcher
slurm:
  partition: normal
  time: 4h  # At most 12 hours on Clariden, and 24 on Daint.
  gpus_per_node: 4
  gpu_request: gpus-per-node
  gpu_memory: 95G
  cpus_per_task: 72
  memory: 0G
  interface: hsn
  srun: ["--environment={site.edf}"]  # The guide advises against giving it to sbatch.
  python: python
  # A small job would take a whole node too, and `debug` allows only two jobs.
  side_jobs: inline
