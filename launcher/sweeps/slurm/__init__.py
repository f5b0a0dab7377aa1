"""A sweep on Slurm: one job array for each round, all queued at submission."""
