"""The sizes of what is taken in pieces. Training and the memory estimate must agree on them."""

LOGITS = 2**23
"""Few enough to cost little memory."""
LEAST_ROWS = 256
"""With fewer, the matrix product would be slow."""
TILE = 4096
"""The most tokens in a tiled MLP at a time. A GPU then has more work than its host has."""
HOST_PAGE = 2**24
"""The bytes of pinned memory that are allocated at a time for offloaded activations."""


def rows_in_a_chunk(vocabulary: int) -> int:
    """Of logits."""
    return max(LOGITS // vocabulary, LEAST_ROWS)
