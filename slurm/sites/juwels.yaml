# JSC's JUWELS Booster: nodes with four A100s. This file was not run there.
#
# Only the opening of JSC's guide was to be had (apps.fz-juelich.de/jsc/hps/juwels/batchsystem.html).
# The settings come from users' and courses' scripts, such as github.com/interTwin-eu/itwinai.
asks:
  slurm.account: your project's budget account
slurm:
  partition: booster
  time: 4h
  gpus_per_node: 4
  gpu_memory: 40G
  cpus_per_task: 12
  memory: 0G
  interface: ib0  # A node's plain name does not lead from one InfiniBand cell to another.
  # A small job would take a whole node too.
  side_jobs: inline
