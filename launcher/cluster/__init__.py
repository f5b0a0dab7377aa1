"""Starting and watching processes: Slurm jobs and ranks."""
