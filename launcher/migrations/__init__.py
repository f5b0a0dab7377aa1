"""All that reads what an earlier release stored, with a module for each kind of thing."""
