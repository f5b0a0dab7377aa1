"""The schema of a run's YAML file, and how that file is read."""
