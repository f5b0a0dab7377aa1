"""`predict`: a result for each row of a file, from any number of ranks."""
