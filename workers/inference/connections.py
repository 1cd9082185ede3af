"""Kept-alive HTTP/1.1 connections, read by the compiled llhttp parser.

A general client's work for each request is a third of a short rollout's, and none of it is needed here: there are no
cookies, redirects or streams.
"""

import asyncio
import base64
import itertools
import socket
import ssl
import time
import zlib
from collections import defaultdict, deque
from functools import cache, lru_cache
from typing import NamedTuple, cast
from urllib.parse import quote, unquote_to_bytes, urlsplit

import aiohappyeyeballs
import httptools

_CONNECT_TIMEOUT = 10.0
_NEXT_ADDRESS_DELAY = 0.25
_ADDRESS_LIFE = 10.0
_IDLE_LIFE = 4.0
"""vLLM closes a connection after 5 idle seconds, and a request that races with that fails."""
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS
_COMMON_HEADERS = "Accept: */*\r\nAccept-Encoding: identity\r\nContent-Type: application/json\r\nUser-Agent: envserver"


class Response(NamedTuple):
    status: int
    headers: dict[bytes, bytes]
    """By lower-case name."""
    body: bytes


class _Origin(NamedTuple):
    host: str
    port: int
    is_secure: bool


class _Target(NamedTuple):
    origin: _Origin
    head: str
    """A request's first lines, from after its method."""
    login: dict[str, str]


class Connections:
    """Opens as many as there are requests at once, and uses each again."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._open: set[_Connection] = set()
        self._idle: defaultdict[_Origin, deque[_Connection]] = defaultdict(deque)
        self._lookups: dict[_Origin, asyncio.Task[list[aiohappyeyeballs.AddrInfoType]]] = {}
        self._turns: defaultdict[_Origin, itertools.count[int]] = defaultdict(itertools.count)
        self._sweep: asyncio.TimerHandle | None = None

    async def request(self, url: str, body: bytes | None, headers: dict[str, str]) -> Response:
        """POST `body`, or GET if it is None. Raises OSError unless a whole reply comes. Cancelling hangs up."""
        target = _target(url)
        head = _head(target, body, headers)
        connection = (kept := self._take_idle(target.origin)) or await self._connect(target.origin)
        try:
            response = await connection.send(head, body or b"")
        except BaseException as error:
            connection.close()
            if kept and body is None and isinstance(error, OSError):  # it had gone stale, and a GET is safe to repeat
                return await self.request(url, body, headers)
            raise
        if connection.is_open:
            connection.idle_since = time.monotonic()
            self._idle[target.origin].append(connection)
            self._sweep = self._sweep or self._loop.call_later(_IDLE_LIFE, self._close_expired)
        return _decompressed(response) if b"content-encoding" in response.headers else response

    async def close(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        for connection in list(self._open):
            connection.close()
        await asyncio.sleep(0)  # a transport closes its socket at the loop's next turn

    def _take_idle(self, origin: _Origin) -> "_Connection | None":
        idle = self._idle[origin]
        while idle:
            if (connection := idle.pop()).is_usable:
                return connection
            connection.close()
        return None

    def _close_expired(self) -> None:
        for origin, idle in list(self._idle.items()):
            while idle and not idle[0].is_usable:
                idle.popleft().close()
            if not idle:
                del self._idle[origin]
        self._sweep = self._loop.call_later(_IDLE_LIFE / 4, self._close_expired) if self._idle else None

    async def _connect(self, origin: _Origin) -> "_Connection":
        addresses = await asyncio.shield(self._look_up(origin))
        if len(addresses) > 1:  # they may be replicas, so each takes its turn
            first = next(self._turns[origin]) % len(addresses)
            addresses = addresses[first:] + addresses[:first]
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                sock = await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_DELAY)
                context, name = (_tls(), origin.host.rstrip(".")) if origin.is_secure else (None, None)
                _, connection = await self._loop.create_connection(
                    lambda: _Connection(self._loop, self._open), sock=sock, ssl=context, server_hostname=name
                )
        except TimeoutError:
            raise ConnectionError(f"cannot connect in {_CONNECT_TIMEOUT:g} s") from None
        return connection

    def _look_up(self, origin: _Origin) -> asyncio.Task[list[aiohappyeyeballs.AddrInfoType]]:
        """Share one lookup of a name, since thousands of connections may open at once."""

        def forget(done: asyncio.Task[list[aiohappyeyeballs.AddrInfoType]]) -> None:
            life = 0 if done.cancelled() or done.exception() else _ADDRESS_LIFE
            self._loop.call_later(life, self._lookups.pop, origin)

        if origin not in self._lookups:
            lookup = self._loop.getaddrinfo(origin.host, origin.port, type=socket.SOCK_STREAM)
            self._lookups[origin] = self._loop.create_task(lookup)  # type: ignore[arg-type]
            self._lookups[origin].add_done_callback(forget)
        return self._lookups[origin]


class _Connection(asyncio.Protocol):
    """Carries one request at a time. The parser calls the `on_` methods."""

    def __init__(self, loop: asyncio.AbstractEventLoop, all_open: set["_Connection"]) -> None:
        self.is_open = False
        self.idle_since = 0.0
        self._loop = loop
        self._all_open = all_open
        self._parser = httptools.HttpResponseParser(self)
        # As other clients do, forgive the slips that leave no doubt where a reply ends.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self._reply: asyncio.Future[Response] | None = None
        self._headers: dict[bytes, bytes] = {}
        self._has_headers = False
        self._body: list[bytes] = []

    @property
    def is_usable(self) -> bool:
        # `connection_lost` comes a turn of the loop after a reset.
        return self.is_open and not self._transport.is_closing() and time.monotonic() - self.idle_since < _IDLE_LIFE

    def send(self, head: bytes, body: bytes) -> asyncio.Future[Response]:
        if not self.is_open:
            raise ConnectionError("the server hung up")
        self._reply = self._loop.create_future()
        self._transport.writelines((head, body) if body else (head,))
        return self._reply

    def close(self, error: OSError | None = None) -> None:
        self.is_open = False
        self._transport.abort()
        reply, self._reply = self._reply, None
        if reply and not reply.done():
            reply.set_exception(error or ConnectionError("the server hung up"))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self.is_open = cast(asyncio.Transport, transport), True
        self._all_open.add(self)

    def data_received(self, data: bytes) -> None:
        if self._reply is None:  # it must never pass for the next request's reply
            return self.close()
        try:
            return self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            return self.close(ConnectionError(f"the reply is not HTTP: {error}"))

    def eof_received(self) -> None:
        if self._has_headers and self._headers.keys().isdisjoint((b"content-length", b"transfer-encoding")):
            self.on_message_complete()  # such a body ends where the connection does
        self.close()

    def connection_lost(self, error: Exception | None) -> None:
        self._all_open.discard(self)
        self.close(ConnectionError(str(error)) if error else None)

    def on_message_begin(self) -> None:
        if self._reply is None:
            self.close()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._has_headers = True

    def on_body(self, piece: bytes) -> None:
        self._body.append(piece)

    def on_message_complete(self) -> None:
        response = Response(self._parser.get_status_code(), self._headers, b"".join(self._body))
        self._headers, self._has_headers, self._body = {}, False, []
        if response.status < 200:  # the real reply follows
            return
        reply, self._reply = self._reply, None
        if reply and not reply.done():
            reply.set_result(response)
        if not self._parser.should_keep_alive() or self._transport.get_write_buffer_size():
            self.close()


def without_login(url: str) -> str:
    """Return a URL that may be shown."""
    scheme, _, rest = url.partition("://")
    place, slash, path = rest.partition("/")
    return f"{scheme}://{place.rpartition('@')[2]}{slash}{path}" if rest else url


@lru_cache(maxsize=256)
def _target(url: str) -> _Target:
    try:
        parts = urlsplit(url)
        host, port, is_secure = (parts.hostname or "").encode("idna").decode(), parts.port, parts.scheme == "https"
    except ValueError:
        host = ""
    if not host or parts.scheme not in ("http", "https"):
        raise ConnectionError("that is not an http or https URL")
    path = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), safe="%/?:@!$&'()*+,;=")
    place = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
    login = base64.b64encode(unquote_to_bytes(f"{parts.username or ''}:{parts.password or ''}")).decode()
    return _Target(
        _Origin(host, port or (443 if is_secure else 80), is_secure),
        f"{path} HTTP/1.1\r\nHost: {place}\r\n{_COMMON_HEADERS}\r\n",
        {"Authorization": f"Basic {login}"} if "@" in parts.netloc else {},
    )


def _head(target: _Target, body: bytes | None, headers: dict[str, str]) -> bytes:
    head = f"GET {target.head}" if body is None else f"POST {target.head}Content-Length: {len(body)}\r\n"
    for name, value in (target.login | headers).items():
        if "\r" in value or "\n" in value or "\0" in value:  # it would start a header, or a request, of its own
            raise ValueError(f"the header {name} has a control character")
        head += f"{name}: {value}\r\n"
    return f"{head}\r\n".encode()


def _decompressed(response: Response) -> Response:
    """Undo the compression that some gateways apply unasked."""
    if not response.body or response.headers[b"content-encoding"].strip().lower() not in (b"gzip", b"deflate"):
        return response
    try:
        return response._replace(body=zlib.decompress(response.body, _GZIP_OR_DEFLATE))
    except zlib.error as error:
        raise ConnectionError(f"the reply cannot be decompressed: {error}") from None


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
