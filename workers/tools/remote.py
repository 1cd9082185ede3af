"""Tools, or a user, behind somebody else's MCP server. It sees the model's arguments, and no task or state."""

from __future__ import annotations

import asyncio
import base64
import os
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from yarl import URL

from envserver.workers.authoring.config import PlacementConfig
from envserver.workers.authoring.content import Image, Result
from envserver.workers.errors import ConfigError, ToolServerError
from envserver.workers.plugins import missing_extra
from envserver.workers.tools.hosts import Call, Host, Visit
from envserver.workers.tools.methods import Tool

try:
    import httpx2
    from mcp import Client, MCPError, types
    from mcp.client.streamable_http import streamable_http_client
except ImportError:
    raise missing_extra("a tool server's url", "mcp") from None

T = TypeVar("T")

_CONNECT_TIMEOUT = 60.0


class RemoteHost(Host):
    def __init__(self, name: str, settings: PlacementConfig, timeout: float | None) -> None:
        self.name = name
        self.timeout = timeout
        self._url = str(settings.url)
        token = os.environ.get(settings.token_var or "", "").strip()
        if settings.token_var and not token:
            raise ConfigError(f"{settings.token_var}, the token for {name}, is not set on this worker")
        self._http = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {token}"} if token else None,
            timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=4),  # uvicorn hangs up after 5 idle seconds
        )

    async def start(self) -> None:
        connection = _Connection(self._url, self._http)
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                self.tools = await connection.use(_list_tools)
        except (ToolServerError, TimeoutError) as error:
            raise ConfigError(f"cannot use {self.name}: {str(error) or 'its MCP server does not answer'}") from None
        finally:
            await connection.close()

    async def open(self, visit: Visit) -> Call:
        connection = _Connection(self._url, self._http)  # a session of its own, in case the server keeps state
        visit.on_close(connection.close)
        await connection.use(lambda client: asyncio.sleep(0))  # a failure to connect comes before any sampling
        return lambda name, arguments: connection.use(lambda client: _call(client, name, arguments))

    async def close(self) -> None:
        await self._http.aclose()


class _Connection:
    """Keeps the client in a task of its own, because on a network error it cancels the task that entered it."""

    def __init__(self, url: str, http: httpx2.AsyncClient) -> None:
        self._where = URL(url).origin()  # the rest may hold a key
        self._client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        self._keeper = asyncio.create_task(self._keep(url, http))

    async def _keep(self, url: str, http: httpx2.AsyncClient) -> None:
        transport = streamable_http_client(url, http_client=http, max_sse_event_size=None)
        async with Client(transport, validate_tool_results=False) as client:
            self._client.set_result(client)
            await self._closing.wait()

    async def use(self, work: Callable[[Client], Awaitable[T]]) -> T:
        either: list[asyncio.Future[Any]] = [self._client, self._keeper]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        try:
            if self._keeper.done():
                self._keeper.result()
            return await work(self._client.result())
        except Exception as error:
            raise ToolServerError(f"the MCP server at {self._where} failed: {_first(error)!r}") from None

    async def close(self) -> None:
        self._closing.set()
        await asyncio.wait([self._keeper], timeout=10 if self._client.done() else 0)
        self._keeper.cancel()
        await asyncio.gather(self._keeper, return_exceptions=True)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _list_tools(client: Client) -> list[Tool]:
    pages = [await client.list_tools()]
    while cursor := pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=cursor))
    return [Tool(tool.name, tool.description or "", tool.input_schema) for page in pages for tool in page.tools]


async def _call(client: Client, name: str, arguments: dict[str, Any]) -> Result:
    try:
        result = await client.call_tool(name, arguments)
    except MCPError as error:
        if error.code != types.INVALID_PARAMS:
            raise
        return Result.error(error.message)
    parts = [_part(block) for block in result.content] or Result.from_tool(result.structured_content).parts
    return Result(parts, result.is_error)


def _part(block: types.ContentBlock) -> str | Image:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent):
        return Image(base64.b64decode(block.data), block.mime_type)
    if isinstance(block, types.EmbeddedResource) and isinstance(block.resource, types.TextResourceContents):
        return block.resource.text
    return str(block.uri) if isinstance(block, types.ResourceLink) else f"[{block.type} left out]"
