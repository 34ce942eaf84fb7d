"""The command line: the only code that knows Hydra, reads argv or changes the process."""
