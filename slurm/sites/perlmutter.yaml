# NERSC's Perlmutter: nodes with four A100s of 40 GB. This file was not run there.
#
# Only part of NERSC's guide was to be had: the opening of docs.nersc.gov/jobs/policy. The request
# follows NERSC's own scripts (github.com/NERSC/nersc-dl-multigpu). The `shared` and `cron` queues,
# the interface and the accounts' names come from users' scripts and notes.
asks:
  slurm.account: your project, such as m1234, without _g
slurm:
  # Every job names a kind of node and a QoS, from which the site chooses the partition.
  constraint: gpu
  qos: regular
  time: 4h
  gpus_per_node: 4
  gpu_request: gpus-per-node
  gpu_memory: 40G
  cpus_per_task: 32
  memory: 0G  # The node is yours. With `qos: shared`, set `memory: null`.
  interface: hsn
  # For a project without CPU hours, set `side_jobs: inline`.
  side_jobs: {constraint: cpu, qos: shared}
  scrontab: {constraint: cron, qos: cron}
