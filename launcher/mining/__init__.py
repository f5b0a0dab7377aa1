"""The mine stage: hard negatives for the training rows, and candidates for a reranker's scores."""
