"""Reaches an environment that is served over HTTP."""

import asyncio
import json
import os
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from pydantic import field_validator

from envserver import ConfigError, TasksetConfig, ToolServerError

_HEALTH_WAIT = 30.0


class HttpServerConfig(TasksetConfig):
    url: str | None = None
    """The base URL of a server that is already running."""
    token_var: str | None = None
    """The environment variable that holds that server's bearer token."""

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str | None) -> str | None:
        if url is not None and not (urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname):
            raise ValueError(f"{url!r} is not an http:// or https:// URL")
        return url and url.rstrip("/")

    def headers(self) -> dict[str, str]:
        if self.token_var is None:
            return {}
        if not (token := os.environ.get(self.token_var, "").strip()):
            raise ConfigError(f"--taskset.token-var: {self.token_var} is not set")
        return {"Authorization": f"Bearer {token}"}

    def read_at_start(self, path: str) -> Any:
        """GET some JSON before any rollout, so that a wrong URL is refused at start-up."""
        request = urllib.request.Request(f"{self.url}{path}")
        for name, value in self.headers().items():
            request.add_unredirected_header(name, value)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
                return json.load(response)
        except (OSError, ValueError, HTTPException) as error:
            raise ConfigError(f"--taskset.url: cannot read {request.full_url}: {error}") from None

    def session(self) -> aiohttp.ClientSession:
        """Return one episode's client, with its own cookies."""
        return aiohttp.ClientSession(
            headers=self.headers(),
            cookie_jar=aiohttp.CookieJar(unsafe=True),  # or it drops those of an IP address
            connector=aiohttp.TCPConnector(force_close=True),  # uvicorn closes an idle one as the model is thinking
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=60),
        )


@contextmanager
def reaching(url: str) -> Iterator[None]:
    """Turn a block's network errors into a fault."""
    try:
        yield
    except (aiohttp.ClientError, ConnectionError) as error:
        raise ToolServerError(f"cannot reach the environment at {url}: {error or type(error).__name__}") from None


async def check_health(http: aiohttp.ClientSession, url: str) -> None:
    """Raise a fault unless the server answers. Not every server has this route, and a 404 is an answer too."""
    try:
        with reaching(url):
            async with asyncio.timeout(_HEALTH_WAIT), http.get(f"{url}/health") as response:
                status = response.status
    except TimeoutError:
        raise ToolServerError(f"the environment at {url} has stopped answering") from None
    if status >= 500:
        raise ToolServerError(f"the environment at {url} answers its health check with {status}")
