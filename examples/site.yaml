# A cluster's settings, written once. Runs take them over with `extends: site.yaml`.
slurm:
  partition: gpu
  account: my-project
  gpu_type: a100
  gpus_per_node: 4
  setup:
    - module load cuda
merge:
  slurm:
    partition: cpu
