"""The HTTP side: the static files, and a read-only JSON API over a run that may still be growing."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Struct

from envserver._evaluation.saved_run import RESULTS, Metadata, read_metadata
from envserver._viewer import overview, rollouts, tokens
from envserver._viewer.conversation import as_text
from envserver._viewer.index import Entries, Index, RunChanged
from envserver._viewer.overview import Count, Figures, TableQuery
from envserver.workers.errors import ConfigError
from envserver.workers.inference.tokenizer import Tokenizer

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# Any port, so that an SSH tunnel may use another. Any other name could be a site's, rebound to loopback.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_FOLLOW_SECONDS = 0.5
_DAMAGED_LISTED = 10

Q = TypeVar("Q")
log = structlog.get_logger()


class RunState(Struct):
    taskset: str
    model: str
    started: str
    finished: str | None
    expected: int
    settings: str
    loading: bool
    bytes_read: int
    bytes: int
    half_written: bool
    damaged: int
    first_damaged: list[int]
    figures: Figures


class _NoQuery(Struct):
    pass


class _RolloutQuery(Struct):
    id: str


class _GroupQuery(_RolloutQuery):
    page: Count | None = None


class _TokenQuery(_RolloutQuery):
    branch: Count = 0
    at: Count = 0


class Viewer:
    def __init__(self, folder: Path, metadata: Metadata, tokenizer: Tokenizer | None) -> None:
        self._folder, self._metadata, self._tokenizer = folder, metadata, tokenizer
        self._index = Index(folder / RESULTS).caught_up()

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_only_loopback])
        app.on_response_prepare.append(_add_headers)
        app.cleanup_ctx.append(self._following)
        app.router.add_get("/api/run", _api(_NoQuery, self._run))
        app.router.add_get("/api/table", _api(TableQuery, lambda query: overview.table(self._index, query)))
        app.router.add_get("/api/rollout", _api(_RolloutQuery, lambda query: rollouts.detail(*self._find(query))))
        app.router.add_get(
            "/api/group", _api(_GroupQuery, lambda query: rollouts.group(*self._find(query), query.page))
        )
        app.router.add_get("/api/tokens", _api(_TokenQuery, self._tokens))
        for path in _STATIC.iterdir():
            if path.suffix in _TYPES:
                app.router.add_get("/" + path.name.removesuffix("index.html"), _file(path))
        return app

    async def _following(self, app: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(self._follow())
        yield
        task.cancel()

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(0 if self._index.loading else _FOLLOW_SECONDS)
            try:
                await asyncio.to_thread(self._catch_up)
            except OSError as error:
                log.warning("the results cannot be read", reason=str(error))
                await asyncio.sleep(10 * _FOLLOW_SECONDS)

    def _catch_up(self) -> None:
        metadata = self._metadata
        with suppress(ConfigError):  # the folder is being replaced, or has gone
            metadata = read_metadata(self._folder)  # first, so that a run is never finished with rows still unseen
        self._index, self._metadata = self._index.caught_up(), metadata

    def _run(self, query: _NoQuery) -> RunState:
        metadata, index = self._metadata, self._index
        return RunState(
            taskset=metadata.taskset,
            model=metadata.model,
            started=metadata.started,
            finished=metadata.finished,
            expected=metadata.expected_rollouts,
            settings=as_text(metadata.settings),
            loading=index.loading,
            bytes_read=index.position,
            bytes=index.size,
            half_written=index.half_written,
            damaged=len(index.damaged),
            first_damaged=index.damaged[:_DAMAGED_LISTED],
            figures=overview.figures(index),
        )

    def _find(self, query: _RolloutQuery) -> tuple[Index, Entries]:
        index = self._index
        if not len(entry := index.find(query.id)):
            reason = "has not been read yet" if index.loading else "is not in this run"
            raise web.HTTPNotFound(text=f"The rollout {query.id} {reason}.")
        return index, entry

    def _tokens(self, query: _TokenQuery) -> tokens.TokenPage:
        index, entry = self._find(query)
        (rollout,) = index.read(entry)
        if query.branch >= len(rollout.branches):
            raise web.HTTPNotFound(text=f"This rollout has no branch {query.branch}.")
        try:
            return tokens.token_page(rollout.branches[query.branch], query.at, self._tokenizer)
        except msgspec.DecodeError as error:
            raise web.HTTPUnprocessableEntity(text=f"Branch {query.branch} is damaged: {error}") from None


def _api(query_type: type[Q], answer: Callable[[Q], Struct]) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        try:
            query = msgspec.convert(dict(request.query), query_type, strict=False)
        except msgspec.ValidationError as error:
            raise web.HTTPBadRequest(text=f"This link is not valid: {error}") from None
        try:
            body = await asyncio.to_thread(lambda: msgspec.json.encode(answer(query)))
        except RunChanged:
            raise web.HTTPConflict(text=f"{RESULTS} has changed since it was read.") from None
        return web.Response(body=body, content_type="application/json")

    return handle


def _file(path: Path) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        # The type is stated, since a system's own table may have none that a browser accepts for a module.
        return web.FileResponse(path, headers={"Content-Type": f"{_TYPES[path.suffix]}; charset=utf-8"})

    return handle


@web.middleware
async def _only_loopback(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not _LOOPBACK_HOST.fullmatch(request.headers.get("Host", "")):
        raise web.HTTPForbidden(text="Open this page as 127.0.0.1 or localhost.")
    return await handler(request)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
