"""All that reads what an earlier release stored, with a module for each kind of thing.

It works on files and plain values, so the packages that store things can all call it.
"""
