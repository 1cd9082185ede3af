"""OpenEnv's WebSocket protocol: one connection is one session, with an environment of its own."""

import asyncio
import contextlib
import json
import random
import time
from typing import Any

import aiohttp

from envserver import ToolServerError
from envserver.tasksets._published.remote import reaching

_CLOSE_WAIT = 10.0
_LARGEST_MESSAGE = 256 << 20


class Disconnected(ToolServerError):
    """The server ended a session without a word."""


class Session:
    _socket: aiohttp.ClientWebSocketResponse | None = None

    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self._http = http
        self._url = url

    async def connect(self, timeout: float) -> bool:
        """Open the session, and return False if the server has no room for it."""
        try:
            async with asyncio.timeout(timeout):
                with reaching(self._url):
                    socket = await self._http.ws_connect(f"{self._url}/ws", max_msg_size=_LARGEST_MESSAGE)
                self._socket, self._answers = socket, asyncio.Queue[str | None]()
                self._reading = asyncio.create_task(self._read(socket))
                answer = await self.ask("state")  # a server says that it is full in place of its first answer
        except TimeoutError:
            raise ToolServerError(f"the environment at {self._url} opened no session in {timeout:g} s") from None
        code = answer["data"].get("code") if answer["type"] == "error" else None
        if code in ("FACTORY_ERROR", "SESSION_ERROR"):
            raise ToolServerError(f"the environment opened no session: {answer['data'].get('message')}")
        if code == "CAPACITY_REACHED":
            await self.close()
        return code != "CAPACITY_REACHED"

    async def ask(self, kind: str, data: dict[str, Any] | None = None) -> Any:
        await self._send({"type": kind} if data is None else {"type": kind, "data": data})
        if (text := await self._answers.get()) is None:
            raise Disconnected(f"the environment at {self._url} ended the session")
        with contextlib.suppress(ValueError):
            if (
                isinstance(answer := json.loads(text), dict)
                and "type" in answer
                and isinstance(answer.get("data"), dict)
            ):
                return answer
        raise ToolServerError(f"{self._url} does not answer as an OpenEnv server does: {text[:200]}")

    async def close(self) -> None:
        """End the session. The server closes its side once it has freed the place, so that is waited for."""
        if self._socket:
            try:
                await self._send({"type": "close"})
                await asyncio.wait([self._reading], timeout=_CLOSE_WAIT)
            finally:
                self._reading.cancel()
                self._socket = None

    async def _send(self, message: dict[str, Any]) -> None:
        assert self._socket
        with contextlib.suppress(ConnectionError, aiohttp.ClientError):  # its last words may still be read
            await self._socket.send_json(message)

    async def _read(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        """Read at all times, since that is what answers pings, and uvicorn drops a client that misses one."""
        try:
            with contextlib.suppress(ConnectionError, aiohttp.ClientError):
                async for message in socket:
                    if message.type is aiohttp.WSMsgType.TEXT:
                        self._answers.put_nowait(message.data)
        finally:
            self._answers.put_nowait(None)


class WaitingLine:
    """The rollouts of one worker that wait for a full server. Only the first keeps asking."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._front = asyncio.Lock()
        self._last_admitted = 0.0

    async def admit(self, session: Session, connect_timeout: float) -> None:
        began = time.monotonic()
        if not self._front.locked() and await session.connect(connect_timeout):
            return
        async with self._front:
            pause = 0.01
            while not await session.connect(connect_timeout):
                if time.monotonic() - max(began, self._last_admitted) > self._timeout:
                    raise ToolServerError(f"the environment has had no free session for {self._timeout:g} s")
                await asyncio.sleep(random.uniform(0, pause))  # at random, so that every worker gets its turns
                pause = min(2 * pause, 0.5)
            self._last_admitted = time.monotonic()
