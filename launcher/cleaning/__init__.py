"""Freeing the disk that finished runs no longer need."""
