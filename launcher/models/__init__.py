"""Fetching and building models and adapters."""
