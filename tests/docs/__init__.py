"""Pages under docs/ that are held to the code: their examples, limits and named tests."""
