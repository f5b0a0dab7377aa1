"""Trying a machine or a cluster in one short job, before a run depends on it."""
