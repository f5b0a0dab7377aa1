"""Ways to spread a model over ranks."""
