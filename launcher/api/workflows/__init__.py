"""What the commands and the Python functions do. It runs in a process that is ours alone."""
