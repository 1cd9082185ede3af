"""A worker's JSON requests, and what each HTTP failure means."""

import email.utils
import errno
import re
import time
from typing import Any

import msgspec

from envserver.workers.errors import HostError, InferenceError
from envserver.workers.inference.calls import ContextOverflow
from envserver.workers.inference.connections import Connections, without_login
from envserver.workers.serializable import to_serializable
from envserver.workers.timing.time_limit import TimeLimit

_OVERFLOW = re.compile(
    r"maximum (context|model|allowed) length|context_length_exceeded|longer than the model's context"
    r"|tokens=\d+ cannot be greater than|max_tokens must be at least 1, got 0"  # vLLM, with no room left
    r"|exceed_context_size_error|exceeds the available context size"  # llama.cpp
)
_HOST_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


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
        self._connections = Connections()

    async def send(self, url: str, body: Any, headers: dict[str, str], timeout: float) -> bytes:
        """POSTs `body` as JSON, or GETs when it is None. Cancelling hangs up, which makes an engine abort."""
        data = None if body is None else _encode(body)
        try:
            async with TimeLimit(timeout):
                response = await self._connections.request(url, data, headers)
        except OSError as error:
            if error.errno in _HOST_ERRORS:
                raise HostError(f"this worker cannot open a connection: {error}") from None
            if isinstance(error, TimeoutError):
                raise HttpFailure(f"no reply from {without_login(url)} in {timeout:g} s") from None
            raise HttpFailure(f"no whole reply from {without_login(url)}: {error}") from None
        if response.status == 200:
            return response.body
        text = " ".join(response.body[:2000].decode(errors="replace").split())
        if response.status in (400, 413) and _OVERFLOW.search(text):
            raise ContextOverflow(text)
        message = f"HTTP {response.status} from {without_login(url)}: {text[:500]}"
        wait = _retry_after(response.headers.get(b"retry-after", b"").decode("latin-1").strip())
        raise HttpFailure(message, response.status, wait)

    async def close(self) -> None:
        await self._connections.close()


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
