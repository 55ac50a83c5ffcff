"""A connection to one MCP server, on the official SDK. Imported on first use: the SDK is slow to load."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from mcp import Client, MCPError
from mcp.types import CallToolResult

from proxy.settings import Settings
from proxy.tools.mcp.connection import Connector
from proxy.tools.mcp.declaration import McpServer
from proxy.tools.mcp.items import ListedTool
from proxy.tools.mcp.policy import INTERNAL_ERROR, McpFailure
from proxy.wire.codec import Json, encode

_MOST_PAGES = 50


class McpSession:
    """A connection to one MCP server. It connects at the first use, and again if the connection breaks."""

    _connector: Connector
    _connected: "asyncio.Future[Client]"

    def __init__(self, server: McpServer, settings: Settings) -> None:
        self._server = server
        self._settings = settings
        self._connection_tasks: list[asyncio.Task[None]] = []
        """The last is the present connection's. The others are over, or closing."""
        self._closing = asyncio.Event()
        self._overflowed = asyncio.Event()

    async def _keep_connected(self, connector: Connector, connected: "asyncio.Future[Client]") -> None:
        """The SDK cancels the task that opened a connection when it breaks, so that is a task of its own."""
        async with connector.connect() as client:
            connected.set_result(client)
            await self._closing.wait()

    async def _use[T](self, work: Callable[[Client], Awaitable[T]]) -> T:
        tasks = self._connection_tasks
        if not tasks or tasks[-1].done() or self._connector.lost:
            self._connector = Connector(self._server, self._settings, self._overflowed.set)
            self._connected = asyncio.get_running_loop().create_future()
            tasks.append(asyncio.create_task(self._keep_connected(self._connector, self._connected)))
        connection_task, connected, seconds = tasks[-1], self._connected, self._settings.mcp_timeout
        try:
            async with asyncio.timeout(seconds):
                either: list[asyncio.Future[Any]] = [connection_task, connected]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if connection_task.done():
                    connection_task.result()
                return await work(connected.result())
        except TimeoutError:
            raise McpFailure(f"The MCP server did not answer within {seconds:g} seconds.") from None
        except Exception as error:
            if self._overflowed.is_set():
                self._overflowed.clear()
                raise self._too_large() from None
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            code = cause.code if isinstance(cause, MCPError) else INTERNAL_ERROR
            raise McpFailure(
                f"The MCP server failed: {str(cause)[: self._settings.mcp_max_output] or type(cause).__name__}", code
            ) from None

    def _too_large(self) -> McpFailure:
        return McpFailure(f"The result is larger than the limit of {self._settings.mcp_max_output} bytes.")

    async def list_tools(self) -> list[ListedTool]:
        async def work(client: Client) -> list[ListedTool]:
            tools: dict[str, ListedTool] = {}
            cursors: list[str | None] = [None]
            for _ in range(_MOST_PAGES):
                page, known = await client.list_tools(cursor=cursors[-1]), len(tools)
                for tool in page.tools:
                    hints = tool.annotations.model_dump(by_alias=True, exclude_none=True) if tool.annotations else None
                    tools.setdefault(tool.name, ListedTool(tool.name, tool.input_schema, tool.description, hints))
                # Some servers give a cursor with every page, and ignore it or start again.
                repeats = len(tools) == known and (page.tools or page.next_cursor in cursors)
                if repeats or not page.next_cursor:
                    return list(tools.values())
                cursors.append(page.next_cursor)
            raise ValueError(f"its tools fill more than {_MOST_PAGES} pages")

        return await self._use(work)

    async def call(self, name: str, arguments: Json) -> tuple[str, bool]:
        """The result as text, and whether the tool says that it failed."""
        result = await self._use(lambda client: client.call_tool(name, arguments))
        text = _text_of(result)
        if len(text.encode()) > self._settings.mcp_max_output:
            raise self._too_large()
        return text, bool(result.is_error)

    async def aclose(self) -> None:
        if tasks := self._connection_tasks:
            self._closing.set()
            await asyncio.wait(tasks, timeout=2)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def _text_of(result: CallToolResult) -> str:
    texts = []
    for block in (block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in result.content):
        inner = block.get("resource", block)
        if "data" in inner or "blob" in inner:
            texts.append(f"[{inner.get('mimeType', 'binary')} content, which cannot be passed on as text]")
        else:
            texts.append(inner["text"] if "text" in inner else encode(block).decode())
    if not texts and result.structured_content is not None:
        return encode(result.structured_content).decode()
    return "\n".join(texts)
