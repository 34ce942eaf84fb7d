"""One file for each command: a function from settings to a result."""
