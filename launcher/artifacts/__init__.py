"""Models and adapters as files, on disk and on the hub. Nothing here imports torch."""
