"""Simulated federation: clients train in rounds, and their adapters are aggregated."""
