#!/bin/bash
# Train with DeepSpeed ZeRO-3: one rank per GPU, or per task where there are none.
#
#   sbatch slurm/train_zero3.sbatch run.yaml [key.path=value ...]
#
# Give resources in front of the script's name, or copy it and add them below:
# --nodes=2 --gres=gpu:4 --cpus-per-gpu=4 --mem=128G --time=8:00:00
#SBATCH --job-name=train-zero3
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

set -e
# The job inherits your environment. Load modules or activate conda here if it needs more.

# With exec, signals for the batch script reach the launcher.
exec "${PYTHON:-python}" -m launcher run "$@" engine.type=zero3
