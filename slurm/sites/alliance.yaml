# The Digital Research Alliance of Canada's Fir, Nibi and Rorqual. This file was not run there.
#
# From "Using GPUs with Slurm", "Running jobs" and the clusters' pages on docs.alliancecan.ca, as
# copied in github.com/CARTE-Toronto/alliance-docs-mcp (May 2026).
# On Narval, set `gpu_type: a100` and `gpu_memory: 40G`. On Trillium, set `side_jobs: inline` and
# keep the output and the cache on scratch, because jobs cannot write to the home folder.
asks:
  slurm.account: your allocation, such as def-someone
slurm:
  # The scheduler chooses the partition. Every job needs a time limit, and every GPU a type.
  time: 3h  # At most 7 days. Shorter jobs can run on more of the nodes.
  gpus_per_node: 4
  gpu_type: h100
  gpu_request: gpus-per-node
  cpus_per_task: 12
