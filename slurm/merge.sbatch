#!/bin/bash
# Merge an adapter into its base model.
#
#   sbatch slurm/merge.sbatch ADAPTER_OR_RUN [merge options]
#
# A model that brings its own Python code needs --trust-remote-code among those options.
# Give resources in front of the script's name (sbatch --partition=cpu --mem=24G ...),
# or copy it and add them below.
#SBATCH --job-name=merge
#SBATCH --time=2:00:00
#SBATCH --cpus-per-task=2
#SBATCH --mem=12G
#SBATCH --requeue
#SBATCH --open-mode=append

set -e
# The job inherits your environment. Load modules or activate conda here if it needs more.

# With exec, signals for the batch script reach the launcher.
exec "${PYTHON:-python}" -m launcher merge "$@"
