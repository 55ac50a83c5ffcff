"""The page, which holds no data and takes no key, and the two routes that it reads, which take the caller's."""

from importlib.resources import files

from starlette import responses

from proxy.edge.endpoint import Handler
from proxy.edge.gateway import Gateway
from proxy.edge.handlers.responses import address_of
from proxy.edge.inspect.prompts import prompt_view
from proxy.edge.inspect.timeline import timeline
from proxy.edge.request import Request
from proxy.edge.response import Response, json_response
from proxy.wire.codec import Json
from proxy.wire.errors import not_found

FILES = {
    "/inspect": "page.html",
    **{f"/inspect/{name}": name for name in ("page.css", "elements.js", "timeline.js", "prompt.js", "page.js")},
}

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
# Trusted Types makes the browser refuse to parse any string as markup, whatever the scripts come to do.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_SECURITY_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


def handler_for(name: str) -> Handler:
    """The handler that serves one of the page's files."""
    body = (files(__package__) / "static" / name).read_bytes()

    async def serve_file(request: Request, gateway: Gateway) -> Response:
        return responses.Response(body, headers=_SECURITY_HEADERS, media_type=_MEDIA_TYPES[name.rpartition(".")[2]])

    return serve_file


async def turns(request: Request, gateway: Gateway) -> Response:
    return _view_response(request, await timeline(gateway.store.backend, address_of(request)))


async def prompt(request: Request, gateway: Gateway) -> Response:
    return _view_response(request, await prompt_view(gateway, request.caller, address_of(request)))


def _view_response(request: Request, view: Json | None) -> Response:
    if view is None:
        raise not_found("response", request.path_param("id"))
    return json_response(view, headers=_SECURITY_HEADERS)
