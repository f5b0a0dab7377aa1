# IDRIS's Jean Zay: the nodes with four H100s. This file was not run there.
#
# Only part of IDRIS's guide was to be had: the openings of its pages on partitions and on hours
# (www.idris.fr/en/docs/jean-zay), which give `prepost` and --gres. The H100 settings and the ban
# on --mem come from users' scripts and notes.
asks:
  slurm.account: your project's H100 hours, such as abc@h100
slurm:
  constraint: h100
  time: 4h  # At most 20 hours in the default QoS.
  gpus_per_node: 4
  gpu_memory: 80G
  cpus_per_task: 24
  # Memory comes with the cores, and must not be asked for.
  sbatch: {hint: nomultithread, mem: false}
  setup:
    - module load arch/h100
  # Its hours are not charged. The cores are for the memory that comes with them.
  side_jobs: {partition: prepost, qos: null, cpus_per_task: 8}
