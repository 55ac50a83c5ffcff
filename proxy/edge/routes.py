"""Every route, with its authentication. Whatever else an engine serves, such as its administration, is a 404."""

from proxy.edge import websocket
from proxy.edge.auth import Auth
from proxy.edge.endpoint import WEBSOCKET, Route
from proxy.edge.handlers import admin, conversations, models, operations, responses
from proxy.edge.inspect import handlers as inspect
from proxy.edge.passthrough import relay

RESPONSES_API = (
    Route("POST", "/v1/responses", responses.create, Auth.BY_ENGINE),
    Route(WEBSOCKET, "/v1/responses", websocket.connect),
    Route("POST", "/v1/responses/compact", responses.compact),
    Route("POST", "/v1/responses/input_tokens", responses.input_tokens),
    Route("GET", "/v1/responses/{id}", responses.retrieve),
    Route("DELETE", "/v1/responses/{id}", responses.delete, ends_work=True),
    Route("POST", "/v1/responses/{id}/cancel", responses.cancel, ends_work=True),
    Route("GET", "/v1/responses/{id}/input_items", responses.input_items),
    Route("POST", "/v1/conversations", conversations.create),
    Route("GET", "/v1/conversations/{id}", conversations.retrieve),
    Route("POST", "/v1/conversations/{id}", conversations.update),
    Route("DELETE", "/v1/conversations/{id}", conversations.delete),
    Route("GET", "/v1/conversations/{id}/items", conversations.list_items),
    Route("POST", "/v1/conversations/{id}/items", conversations.add_items),
    Route("GET", "/v1/conversations/{id}/items/{item}", conversations.retrieve_item),
    Route("DELETE", "/v1/conversations/{id}/items/{item}", conversations.delete_item),
)
"""The routes that middleware mode takes from the app that it wraps."""

STANDALONE = (
    *RESPONSES_API,
    *(Route("POST", path, relay.handler_for(path), Auth.BY_ENGINE) for path in relay.ROUTES),
    Route("GET", "/v1/models", models.list_models, Auth.BY_ENGINE),
    Route("GET", "/v1/models/{model:path}", models.retrieve_model, Auth.BY_ENGINE),
    Route("GET", "/health", operations.health, Auth.PUBLIC),
    Route("GET", "/ready", operations.ready, Auth.PUBLIC),
    Route("GET", "/metrics", operations.scrape, Auth.METRICS_KEY),
    Route("GET", "/admin/responses", admin.list_responses, Auth.ADMIN_KEY),
    Route("GET", "/admin/conversations", admin.list_conversations, Auth.ADMIN_KEY),
    Route("GET", "/admin/usage", admin.usage, Auth.ADMIN_KEY),
    Route("GET", "/admin/data", admin.export, Auth.ADMIN_KEY),
    Route("DELETE", "/admin/data", admin.erase, Auth.ADMIN_KEY),
    *(Route("GET", path, inspect.handler_for(name), Auth.PUBLIC) for path, name in inspect.FILES.items()),
    Route("GET", "/inspect/responses/{id}", inspect.turns),
    Route("GET", "/inspect/responses/{id}/prompt", inspect.prompt),
)
"""The routes of the gateway when it runs by itself, or is mounted in another app."""
