"""Scoring several models on the same held-out rows."""
