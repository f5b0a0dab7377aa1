#!/bin/bash
# Train with FSDP2, or with accelerate's DDP if you add engine.type=ddp.
#
#   sbatch slurm/train_accelerate.sbatch run.yaml [key.path=value ...]
#
# Give resources in front of the script's name, or copy it and add them below:
# --nodes=2 --gres=gpu:4 --cpus-per-gpu=4 --mem=128G --time=8:00:00
#SBATCH --job-name=train-accelerate
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

set -e
# The job inherits your environment. Load modules or activate conda here if it needs more.

# With exec, signals for the batch script reach the launcher.
exec "${PYTHON:-python}" -m launcher run "${1:?give a config}" engine.type=fsdp "${@:2}"
