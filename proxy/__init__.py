"""The Responses API in front of any Chat Completions server."""

# Loaded at first use from Python 3.15 on, so that `--help` and a wrong flag answer without loading the server.
__lazy_modules__ = ["proxy.edge.app", "proxy.edge.middleware", "proxy.settings"]

from proxy.edge.app import create_app
from proxy.edge.middleware import ResponsesMiddleware
from proxy.settings import Settings

__all__ = ["ResponsesMiddleware", "Settings", "create_app"]
