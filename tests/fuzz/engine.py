"""An engine that can send any bytes at all."""

import asyncio
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.engine import Answer, ScriptedEngine, call, thought

ARGUMENTS = {"a": "x", "input": "aaa", "commands": ["ls"], "command": ["ls"], "type": "delete_file", "path": "p"}


@dataclass
class Bytes:
    pieces: list
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "application/json"})
    reset: bool = False


def obliging(asked):
    if asked.get("tools") and asked.get("tool_choice") != "none":
        return Answer(["Let me see.", call(asked["tools"][0]["function"]["name"], ARGUMENTS)], "tool_calls")
    return Answer([thought("hm"), '{"a":', '"ok"}'])


class RawEngine(ScriptedEngine):
    """A scripted engine that can also answer any path with raw bytes."""

    def reset(self):
        super().reset()
        self.default, self.overrides = obliging, {}

    @contextmanager
    def sending(self, overrides):
        """Within the block, the paths in `overrides` get those Bytes."""
        self.overrides = overrides
        try:
            yield
        finally:
            self.overrides = {}

    async def _handle(self, request):
        if (answer := self.overrides.get(request.path)) is None:
            return await super()._handle(request)
        await request.read()
        self.paths.append(request.path)
        response = web.StreamResponse(status=answer.status, headers=answer.headers)
        try:
            await response.prepare(request)
            for piece in answer.pieces:
                await response.write(piece)
        except ConnectionError:
            raise asyncio.CancelledError from None
        if answer.reset:
            request.transport.abort()
        return response
