"""Measurements beside a peer. docs/speed.md has their figures."""
