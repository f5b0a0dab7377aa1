"""What is found out before the queue."""
