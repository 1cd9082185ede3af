"""Carries one rollout's HTTP requests to its Session, and the replies back."""

import asyncio
from functools import partial

import msgspec
import structlog
from aiohttp import web

from envserver.workers.errors import RolloutFault
from envserver.workers.inference.calls import Generation
from envserver.workers.proxy.conversation import Chat, Refusal
from envserver.workers.proxy.dialect import Caller, Exchange, Json
from envserver.workers.proxy.history import History
from envserver.workers.proxy.memory import Memory
from envserver.workers.proxy.retried_calls import RetriedCalls
from envserver.workers.session.session import CallRefused, RolloutStopped, Session

log = structlog.get_logger()

BODY_LIMIT = 64 << 20
KEEP_ALIVE_SECONDS = 5.0


def json_response(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


class Relay:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._caller = Caller(session.model, Memory(), History())
        self._retried_calls = RetriedCalls()
        self._has_warned = False

    async def complete(self, request: web.BaseRequest, dialect: type[Exchange]) -> web.StreamResponse:
        exchange = await self._read(request, dialect)
        stream = _Stream(request, exchange) if exchange.streamed else None
        says_retry = request.headers.get("X-Stainless-Retry-Count", "0") != "0"  # both official SDKs send it
        sample = partial(self._sample, exchange.chat)
        try:
            async with self._retried_calls.sending(exchange.chat, sample, says_retry=says_retry) as generation:
                if stream:
                    return await stream.end(generation)
                response = json_response(exchange.reply(generation))
                await response.prepare(request)
                await response.write_eof()
                return response
        except Refusal as refusal:
            if stream and stream.response.prepared:
                return await stream.fail(refusal)
            raise
        finally:
            if stream:
                stream.keeping_alive.cancel()

    async def count_tokens(self, request: web.BaseRequest, dialect: type[Exchange]) -> int:
        chat = (await self._read(request, dialect)).chat
        return await self._session.count_tokens(chat.messages, chat.tools)

    @property
    def model(self) -> str:
        return self._caller.model

    async def _read(self, request: web.BaseRequest, dialect: type[Exchange]) -> Exchange:
        try:
            if (request.content_length or 0) > BODY_LIMIT:
                raise web.HTTPRequestEntityTooLarge(BODY_LIMIT, 0)
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise Refusal(f"a request may hold {BODY_LIMIT >> 20} MiB at most", 413, "request_too_large") from None
        except web.RequestPayloadError:
            raise Refusal("the request's body cannot be read") from None
        exchange = dialect(body, self._caller)
        self._caller.memory.restore(exchange.chat.messages)
        return exchange

    async def _sample(self, chat: Chat) -> Generation:
        try:
            generation = await self._session.complete(chat.messages, chat.tools, chat.options, untrusted=True)
        except CallRefused as refused:
            if not self._has_warned:  # the model's code could fill the log
                self._has_warned = True
                log.warning("an agent's request was refused, and its rollout goes on", reason=str(refused))
            raise Refusal("the model cannot take this request; the worker's log says why") from None
        except RolloutStopped as stopped:
            raise Refusal(f"the rollout has ended: {stopped}", code="rollout_stopped") from None
        except RolloutFault as fault:  # its message may name the engine, which is not for the sandbox to know
            raise Refusal(f"the rollout has failed: {type(fault).__name__}", code="rollout_failed") from None
        self._caller.memory.remember(generation.message)
        return generation


class _Stream:
    """Opens only when there is something to say, so that a quick failure still gets its own HTTP status."""

    def __init__(self, request: web.BaseRequest, exchange: Exchange) -> None:
        self._request = request
        self._exchange = exchange
        self.response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        self.keeping_alive = asyncio.create_task(self._keep_alive())

    async def end(self, generation: Generation) -> web.StreamResponse:
        self.keeping_alive.cancel()
        opening = await self._open(generation.usage.prompt_tokens)
        await self.response.write_eof(opening + self._exchange.closing(generation))
        return self.response

    async def fail(self, refusal: Refusal) -> web.StreamResponse:
        self.keeping_alive.cancel()
        await self.response.write_eof(self._exchange.broken(refusal))
        return self.response

    async def _open(self, prompt_tokens: int) -> bytes:
        if self.response.prepared:
            return b""
        await self.response.prepare(self._request)
        return self._exchange.opening(prompt_tokens)

    async def _keep_alive(self) -> None:
        try:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await self.response.write(await self._open(0) + self._exchange.keep_alive())
        except ConnectionError:
            return  # the server cancels the call itself
