"""First configs: for a data file and a model, or from another trainer's config."""
