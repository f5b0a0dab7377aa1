# Any cluster with Apptainer and NVIDIA GPUs. This file was not run on such a cluster.
#
# Add your partition, account and GPUs. If the site does not bind the folders of the run into
# containers, name them in APPTAINER_BIND under `env`.
asks:
  site.image: a .sif file with torch and the launcher
slurm:
  python: [apptainer, exec, --nv, "{site.image}", python3]
