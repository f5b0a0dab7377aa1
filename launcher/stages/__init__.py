"""Putting the parts together: submitting a run, and carrying out its stages."""
