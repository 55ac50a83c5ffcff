"""The routes that /inspect reads."""
