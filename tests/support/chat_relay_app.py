"""A small chat app with the middleware around it. It relays to an engine, so that a test can script its answers.

python -m tests.support.chat_relay_app PORT ENGINE_PORT
"""

import sys
import tempfile
from contextlib import asynccontextmanager

import aiohttp
import uvicorn
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route

from proxy import ResponsesMiddleware


def chat_app(engine_url):
    @asynccontextmanager
    async def lifespan(_):
        async with aiohttp.ClientSession(engine_url) as session:
            yield {"session": session}

    async def relay(request):
        headers = {name: value for name, value in request.headers.items() if name in ("authorization", "content-type")}
        reply = await request.state.session.request(
            request.method, request.url.path, data=await request.body(), headers=headers
        )

        async def pieces():
            async with reply:
                async for piece in reply.content.iter_any():
                    yield piece

        passed = {name: reply.headers[name] for name in ("content-type", "retry-after") if name in reply.headers}
        return StreamingResponse(pieces(), reply.status, passed)

    routes = [Route("/v1/chat/completions", relay, methods=["POST"]), Route("/v1/models", relay)]
    return Starlette(routes=routes, lifespan=lifespan)


if __name__ == "__main__":
    port, engine_port = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        app = chat_app(f"http://127.0.0.1:{engine_port}")
        app.add_middleware(ResponsesMiddleware, store=f"sqlite:///{folder}/store.db")
        uvicorn.run(app, port=port, log_level="warning")
