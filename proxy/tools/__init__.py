"""Hosted tools: those that the gateway runs itself. Each is a package here, and is listed in `registry`."""
