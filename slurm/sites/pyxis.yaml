# Any cluster with Pyxis and Enroot. This file was not run on such a cluster.
#
# Add your partition, account and GPUs.
asks:
  site.image: a .sqsh file with torch and the launcher
  site.mounts: the folders that hold the run, its data and the caches, such as /home,/scratch
slurm:
  srun: ["--container-image={site.image}", "--container-mounts={site.mounts}"]
  python: python3
