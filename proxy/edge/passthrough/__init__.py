"""The engines' own inference routes, such as /v1/chat/completions, which the gateway passes through."""
