#!/bin/bash -l
# Call `retrain` from cron, at a site where that takes more than a PATH.
#
#   0 2 * * * PYTHON=/path/to/venv/bin/python /path/to/retrain.sh /path/to/run.yaml
#
# `python -m launcher schedule` writes an entry that needs no script. Copy this one to load modules,
# activate conda or read tokens first. With -l above, bash has read the profile that cron leaves out.

set -e
# module load slurm cuda
# export HF_TOKEN=$(cat ~/.config/hf-token)

exec "${PYTHON:-python}" -m launcher retrain "$@" --quiet --wait
