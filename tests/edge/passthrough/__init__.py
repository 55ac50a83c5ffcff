"""The engine's own inference routes, passed through."""
