"""A series of runs on growing data, of which one is the current model."""
