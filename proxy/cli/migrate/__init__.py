"""`responses-gateway migrate`, which copies one store to another."""

from proxy.cli.migrate.command import main

__all__ = ["main"]
