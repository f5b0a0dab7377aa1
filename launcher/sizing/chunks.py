"""How many rows of logits exist at a time. The loss and the memory estimate must agree on it."""

LOGITS = 2**23
"""Few enough to cost little memory."""
LEAST_ROWS = 256
"""With fewer, the matrix product would be slow."""


def rows_in_a_chunk(vocabulary: int) -> int:
    return max(LOGITS // vocabulary, LEAST_ROWS)
