"""Matrices of cases, of which CI runs a few."""

import pytest


def slow_except(quick, matrix):
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.slow) for case in matrix]
