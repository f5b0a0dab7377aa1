# CINECA's Leonardo Booster: nodes with four A100s of 64 GB. This file was not run there.
#
# Only part of CINECA's guide was to be had: the hardware in docs.hpc.cineca.it/hpc/leonardo.html.
# The partitions and their limits come from users' scripts and notes.
asks:
  slurm.account: your Booster project, as `saldo -b` lists it
slurm:
  partition: boost_usr_prod
  time: 4h  # At most 24 hours.
  gpus_per_node: 4
  gpu_memory: 64G
  cpus_per_task: 8
  # It costs no budget, and gives a job at most 4 cores, 30 GB and 4 hours.
  side_jobs: {partition: lrd_all_serial, qos: null, cpus_per_task: 4}
