"""Attention for several examples in one row, each of which attends only to itself.

Its cost follows the sum of the examples' squared lengths. No way of computing it keeps a matrix of
scores for the backward pass, or builds a mask of the whole row.
"""

from launcher.models.attention.interface import PACKED, packed_attention

__all__ = ["PACKED", "packed_attention"]
