"""Remote MCP servers as a hosted tool."""
