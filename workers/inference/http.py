"""A worker's one connection pool, and what each HTTP failure means."""

import email.utils
import errno
import re
import time
from functools import lru_cache
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from envserver.workers.errors import HostError, InferenceError
from envserver.workers.inference.calls import ContextOverflow
from envserver.workers.serializable import to_serializable
from envserver.workers.timing.time_limit import TimeLimit

_OVERFLOW = re.compile(
    r"maximum (context|model|allowed) length|context_length_exceeded|longer than the model's context"
    r"|tokens=\d+ cannot be greater than|max_tokens must be at least 1, got 0"  # vLLM, with no room left
    r"|exceed_context_size_error|exceeds the available context size"  # llama.cpp
)
_HOST_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
_CONNECT_TIMEOUT = 10.0
_parse_url = lru_cache(maxsize=64)(URL)


class HttpFailure(InferenceError):
    def __init__(self, message: str, status: int | None = None, retry_after: float | None = None) -> None:
        """`status` is None when no whole reply came."""
        may_pass = status is None or status in (408, 409, 429) or (status >= 500 and status != 501)
        super().__init__(message, retryable=may_pass, retry_after=retry_after)
        self.status = status

    @property
    def suggests_outage(self) -> bool:
        """Whether the server may be down. A probe then tells that from a fault of this request."""
        return self.status is None or self.status in (401, 403, 404, 408, 429) or self.status >= 500


class Http:
    def __init__(self) -> None:
        self._pool = aiohttp.ClientSession(
            # vLLM closes a connection after 5 idle seconds, and a request that races with that fails.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Content-Type": "application/json"},
            read_bufsize=2**20,
        )

    async def send(self, url: str, body: Any, headers: dict[str, str], timeout: float) -> bytes:
        """POSTs `body` as JSON, or GETs when it is None. Cancelling hangs up, which makes an engine abort."""
        method, data = ("GET", None) if body is None else ("POST", _encode(body))
        target = _parse_url(url)
        try:
            async with (
                TimeLimit(timeout),
                self._pool.request(method, target, data=data, headers=headers, allow_redirects=False) as response,
            ):
                content = await response.read()
        except aiohttp.ClientError as error:
            if isinstance(error, OSError) and error.errno in _HOST_ERRORS:
                raise HostError(f"this worker cannot open a connection: {error}") from None
            raise HttpFailure(f"no whole reply from {target.with_user(None)}: {error}") from None
        except TimeoutError:
            raise HttpFailure(f"no reply from {target.with_user(None)} in {timeout:g} s") from None
        if response.status == 200:
            return content
        text = " ".join(content[:2000].decode(errors="replace").split())
        if response.status in (400, 413) and _OVERFLOW.search(text):
            raise ContextOverflow(text)
        message = f"HTTP {response.status} from {target.with_user(None)}: {text[:500]}"
        raise HttpFailure(message, response.status, _retry_after(response.headers.get("Retry-After", "")))

    async def close(self) -> None:
        await self._pool.close()


def bearer(key: str | None) -> dict[str, str]:
    """Return the header that carries an API key, if there is one."""
    return {"Authorization": f"Bearer {key}"} if key else {}


def _encode(body: Any) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:
        return msgspec.json.encode(to_serializable(body))


def _retry_after(header: str) -> float | None:
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    date = email.utils.parsedate_tz(header)
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else None
