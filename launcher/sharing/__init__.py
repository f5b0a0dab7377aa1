"""`push`: a result on the hub."""
