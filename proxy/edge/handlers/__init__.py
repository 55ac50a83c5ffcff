"""The handlers of the API's own routes. Each takes a request and the gateway, and returns a response."""
