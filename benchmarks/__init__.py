"""Measurements beside a peer. docs/benchmarks.md has their figures."""
