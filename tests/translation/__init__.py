"""Translation between the two APIs, without I/O."""
