"""Decides where and when each turn runs. Nothing here does I/O or reads a clock."""
