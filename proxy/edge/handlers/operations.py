"""The routes for whoever runs the gateway. They take no API key."""

import asyncio
import re

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette import responses

from proxy.edge.gateway import Gateway
from proxy.edge.request import Request
from proxy.edge.response import Response, json_response
from proxy.observe import metrics
from proxy.wire.errors import ApiError

_READY_SECONDS = 2
_PRIVATE_LABEL = re.compile(rb'[{,](?:tenant|engine)="')


async def health(request: Request, gateway: Gateway) -> Response:
    return json_response({"status": "ok"})


async def ready(request: Request, gateway: Gateway) -> Response:
    if gateway.draining:
        raise ApiError(503, "shutting_down", "The gateway is shutting down.")
    if not any(engine.healthy and not engine.settings.drain for engine in gateway.fleet.engines):
        raise ApiError(503, "engine_unreachable", "No engine answers.")
    checks = asyncio.ensure_future(gateway.store.is_healthy()), asyncio.ensure_future(gateway.store.is_full())
    _, unanswered = await asyncio.wait(checks, timeout=_READY_SECONDS)
    for check in unanswered:
        check.cancel()
    healthy, full = checks
    if unanswered or not healthy.result():
        raise ApiError(503, "store_unavailable", "The store does not answer.")
    # A full Redis is full for every replica. With all of them out of the balancer, nobody could delete to make room.
    if full.result() and gateway.store.is_local:
        raise ApiError(503, "store_full", "The store is full.")
    return json_response({"status": "store_full" if full.result() else "ready"})


async def scrape(request: Request, gateway: Gateway) -> Response:
    text = await asyncio.to_thread(metrics.render)
    if not gateway.settings.current.metrics_key:  # Anyone may be asking.
        text = b"".join(line for line in text.splitlines(keepends=True) if not _PRIVATE_LABEL.search(line))
    return responses.Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
