"""The Python interface, and the workflows that it shares with the command line.

`functions` and `run` are what `import launcher` offers. They run in the user's process, and hand
the `workflows` to a child process. A command calls the same workflows in its own process.
"""
