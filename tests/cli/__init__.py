"""The command line: flags, start-up and `check`."""
