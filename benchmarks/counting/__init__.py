"""Counting the kernels that a GPU would run, without one. `benchmarks.gpu_cost` uses it."""
