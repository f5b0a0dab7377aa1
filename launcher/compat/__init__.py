"""Every use of a library's private API, in a file for each library.

Each file has a test in tests/compat/ that fails if its library changes. The libraries are imported
inside the functions, so that the login side can import any of these files without torch.
"""
