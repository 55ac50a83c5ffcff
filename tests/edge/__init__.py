"""Routes, authentication, tenants, bodies, WebSocket, middleware mode and reloaded settings."""
