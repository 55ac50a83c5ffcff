"""MCP tools, against a real MCP server."""
