"""`python -m tests.simulated` builds the device ahead of the tests."""

from tests.simulated import library

print(library.built())
