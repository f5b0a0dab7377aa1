"""From users' files to tokenized examples, and from those to a step's batches."""
