"""Serves one rollout's toolbox over MCP, as a route of the interception proxy."""

import asyncio
import base64
from collections.abc import MutableMapping
from typing import Any

from aiohttp import web

from envserver.workers.authoring.content import Image, Result
from envserver.workers.errors import RolloutFault
from envserver.workers.plugins import missing_extra
from envserver.workers.proxy.server import Handler
from envserver.workers.tools.toolbox import OVER, Toolbox

try:
    from mcp import types
    from mcp.server.lowlevel.server import Server
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
except ImportError:
    raise missing_extra("serving tools to an agent", "mcp") from None


def route(toolbox: Toolbox) -> Handler:
    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        functions = (schema["function"] for schema in toolbox.schemas)
        tools = [
            types.Tool(name=f["name"], description=f["description"], input_schema=f["parameters"]) for f in functions
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            return _as_mcp(await toolbox.call(params.name, params.arguments or {}))
        except RolloutFault:  # the toolbox has ended the rollout, and its reasons are not the agent's to read
            return _as_mcp(OVER)

    server: Server[Any] = Server("envserver", on_list_tools=list_tools, on_call_tool=call_tool)

    async def handle(request: web.BaseRequest) -> web.Response:
        # Stateless, so nothing outlives the request: the rollout's secret is the session.
        manager = StreamableHTTPSessionManager(server, json_response=True, stateless=True)
        exchange = _AsgiExchange(await request.read())
        async with manager.run():
            await manager.handle_request(_scope(request), exchange.receive, exchange.send)
        return exchange.response()

    return handle


def _as_mcp(result: Result) -> types.CallToolResult:
    return types.CallToolResult(content=[_block(part) for part in result.parts], is_error=result.is_error)


def _block(part: str | Image) -> types.TextContent | types.ImageContent:
    if isinstance(part, str):
        return types.TextContent(text=part)
    return types.ImageContent(data=base64.b64encode(part.data).decode(), mime_type=part.media_type)


def _scope(request: web.BaseRequest) -> dict[str, Any]:
    headers = [(name.lower(), value) for name, value in request.raw_headers]
    return {"type": "http", "method": request.method, "path": request.path, "query_string": b"", "headers": headers}


class _AsgiExchange:
    """One request and its whole response. The SDK speaks ASGI, and the proxy is aiohttp's."""

    def __init__(self, body: bytes) -> None:
        self._inbox: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self._inbox.put_nowait({"type": "http.request", "body": body})
        self.receive = self._inbox.get
        self._sent: list[MutableMapping[str, Any]] = []

    async def send(self, message: MutableMapping[str, Any]) -> None:
        self._sent.append(message)

    def response(self) -> web.Response:
        start, *chunks = self._sent
        headers = [(name.decode(), value.decode()) for name, value in start["headers"]]
        body = b"".join(chunk.get("body", b"") for chunk in chunks)
        return web.Response(status=start["status"], headers=headers, body=body)
