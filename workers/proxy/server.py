"""The interception proxy: one HTTP server on loopback for all of a worker's rollouts, each behind its own secret."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from envserver.workers.proxy.anthropic_messages import AnthropicMessages
from envserver.workers.proxy.conversation import Refusal
from envserver.workers.proxy.dialect import Exchange
from envserver.workers.proxy.openai_chat import OpenAIChat
from envserver.workers.proxy.openai_responses import OpenAIResponses
from envserver.workers.proxy.relay import BODY_LIMIT, Relay, json_response
from envserver.workers.session.session import Session

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

MOST_OPEN_REQUESTS = 256
_DIALECTS: dict[str, type[Exchange]] = {
    "/chat/completions": OpenAIChat,
    "/responses": OpenAIResponses,
    "/messages": AnthropicMessages,
}
_COUNTERS: dict[str, type[Exchange]] = {
    "/responses/input_tokens": OpenAIResponses,
    "/messages/count_tokens": AnthropicMessages,
}


@dataclass(slots=True)
class _Guest:
    relay: Relay
    mounts: dict[str, Handler] = field(default_factory=dict)
    requests: set[asyncio.Task[Any]] = field(default_factory=set)


class Proxy:
    def __init__(self) -> None:
        self._guests: dict[str, _Guest] = {}
        self._runner: web.ServerRunner | None = None
        self._starting = asyncio.Lock()

    async def start(self) -> int:
        """Listens, if it does not yet, and returns the port."""
        async with self._starting:
            if self._runner is None:
                server = web.Server(self._handle, request_factory=_request, handler_cancellation=True, access_log=None)
                self._runner = web.ServerRunner(server, shutdown_timeout=1.0)
                await self._runner.setup()
            if not self._runner.addresses:
                await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
            return int(self._runner.addresses[0][1])

    def admit(self, session: Session) -> str:
        """Returns the secret that opens this session."""
        secret = f"sk-{secrets.token_hex(24)}"
        self._guests[secret] = _Guest(Relay(session))
        return secret

    def mount(self, secret: str, path: str, handler: Handler) -> None:
        """Gives `handler` that secret's requests for exactly `path`, by any method."""
        self._guests[secret].mounts[path] = handler

    def revoke(self, secret: str) -> None:
        """Also cancels the secret's requests in flight."""
        if guest := self._guests.pop(secret, None):
            for request in guest.requests:
                request.cancel()

    async def close(self) -> None:
        for secret in list(self._guests):
            self.revoke(secret)
        async with self._starting:
            if self._runner:
                await self._runner.cleanup()
                self._runner = None

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.path.removeprefix("/v1")
        try:
            guest = self._guest(request)
            task = asyncio.current_task()
            assert task
            guest.requests.add(task)
            try:
                if request.headers.get("Expect", "").lower() == "100-continue":  # curl waits for this
                    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                    request.writer.output_size = 0  # the reply has not begun
                return await _route(guest, request, path)
            finally:
                guest.requests.remove(task)
        except Refusal as refusal:
            dialect = _DIALECTS.get(path) or _COUNTERS.get(path) or OpenAIChat
            response = json_response(dialect.error(refusal), refusal.status)
            response.headers["X-Should-Retry"] = "true" if refusal.status == 429 else "false"
            return response
        except ConnectionResetError:
            return web.Response(status=499)  # nobody is left to read it

    def _guest(self, request: web.BaseRequest) -> _Guest:
        bearer = request.headers.get("Authorization", "").rpartition(" ")[2]
        guest = self._guests.get(bearer) or self._guests.get(request.headers.get("X-Api-Key", ""))
        if guest is None:
            raise Refusal("the API key is not that of a running rollout", 401, "invalid_api_key")
        if len(guest.requests) >= MOST_OPEN_REQUESTS:
            raise Refusal(f"a rollout may have {MOST_OPEN_REQUESTS} requests open at most", 429, "rate_limit_exceeded")
        return guest


def _request(*parts: Any) -> web.BaseRequest:
    return web.BaseRequest(*parts, loop=asyncio.get_running_loop(), client_max_size=BODY_LIMIT)  # type: ignore[misc]


async def _route(guest: _Guest, request: web.BaseRequest, path: str) -> web.StreamResponse:
    if handler := guest.mounts.get(request.path):
        return await handler(request)
    if request.method == "POST" and path in _DIALECTS:
        return await guest.relay.complete(request, _DIALECTS[path])
    if request.method == "POST" and path in _COUNTERS:
        count = await guest.relay.count_tokens(request, _COUNTERS[path])
        return json_response({"object": "response.input_tokens", "input_tokens": count})
    if request.method == "GET" and (path == "/models" or path.startswith("/models/")):
        return _models(guest.relay.model, listed=path == "/models")
    raise Refusal(f"the proxy does not serve {request.method} {request.path!a}", 404, "not_found")


def _models(name: str, *, listed: bool) -> web.Response:
    """Has the fields of both OpenAI's answer and Anthropic's. Any name leads to the trainer's model."""
    model = {"id": name, "object": "model", "created": 0, "owned_by": "envserver"}
    model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    listing = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
    return json_response(listing if listed else model)
