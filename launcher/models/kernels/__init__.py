"""Faster ways to compute the commonest modules, each admitted by a comparison with its own."""
