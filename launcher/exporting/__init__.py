"""Writing a result for a server, and checking what that server makes of it."""
