"""The HTTP side: the static files, and a read-only JSON API over a run that may still be growing."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Struct

from envserver._evaluation.saved_run import RESULTS, Recording
from envserver._viewer import overview, rollouts, tokens
from envserver._viewer.comparison import Comparison, ComparisonQuery, compare
from envserver._viewer.conversation import as_text
from envserver._viewer.curves import curves
from envserver._viewer.followed_run import FollowedRun
from envserver._viewer.index import Index, RunChanged
from envserver._viewer.overview import Contents, Figures, TableQuery
from envserver._viewer.selection import Count, Scope, Selection
from envserver._viewer.tasks import TasksQuery, tasks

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
_DAMAGED_LISTED = 10

Q = TypeVar("Q")


class RunState(Struct):
    folders: list[str]
    """This run's, and that of the one that it is compared with."""
    kind: str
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
    recording: Recording | None
    contents: Contents
    figures: Figures


class _Side(Struct):
    other: bool = False
    """Shows the run that the first is compared with."""


class _RolloutQuery(Scope, kw_only=True):
    id: str


class _GroupQuery(_RolloutQuery):
    page: Count | None = None


class _TokenQuery(_RolloutQuery):
    branch: Count = 0
    at: Count = 0


Runs = list[FollowedRun]
"""The run to show, then the one to compare it with, if any."""


def application(runs: Runs) -> web.Application:
    async def following(app: web.Application) -> AsyncIterator[None]:
        followers = [asyncio.create_task(run.follow()) for run in runs]
        yield
        for follower in followers:
            follower.cancel()

    app = web.Application(middlewares=[_only_loopback])
    app.on_response_prepare.append(_add_headers)
    app.cleanup_ctx.append(following)

    def add_get(path: str, query_type: type[Q], answer: Callable[[Runs, Q], Struct]) -> None:
        app.router.add_get(path, _api(runs, query_type, answer))

    add_get("/api/run", Scope, _run)
    add_get("/api/table", TableQuery, lambda runs, query: overview.table(runs[0].index, query))
    add_get("/api/curves", Selection, lambda runs, query: curves(runs[0].index, query))
    add_get("/api/tasks", TasksQuery, lambda runs, query: tasks(runs[0].index, query, runs[0].pass_reward))
    add_get("/api/comparison", ComparisonQuery, _comparison)
    add_get("/api/rollout", _RolloutQuery, lambda runs, query: rollouts.detail(*_find(runs, query), query.agent))
    add_get("/api/group", _GroupQuery, lambda runs, query: rollouts.group(*_find(runs, query), query.agent, query.page))
    add_get("/api/tokens", _TokenQuery, _tokens)
    for path in _STATIC.iterdir():
        if path.suffix in _TYPES:
            app.router.add_get("/" + path.name.removesuffix("index.html"), _file(path))
    return app


def _run(runs: Runs, scope: Scope) -> RunState:
    metadata, index = runs[0].metadata, runs[0].index
    contents = overview.contents(index)
    return RunState(
        folders=[str(run.folder).encode(errors="replace").decode() for run in runs],
        kind=metadata.kind,
        taskset=metadata.taskset or ", ".join(contents.tasksets),
        model=metadata.model,
        started=metadata.started,
        finished=metadata.finished,
        expected=metadata.expected_rollouts,
        settings=as_text(metadata.settings),
        loading=any(run.index.loading for run in runs),
        bytes_read=sum(run.index.position for run in runs),
        bytes=sum(run.index.size for run in runs),
        half_written=index.half_written,
        damaged=len(index.damaged),
        first_damaged=index.damaged[:_DAMAGED_LISTED],
        recording=metadata.recording,
        contents=contents,
        figures=overview.figures(index, scope),
    )


def _comparison(runs: Runs, query: ComparisonQuery) -> Comparison:
    if len(runs) < 2:
        raise web.HTTPNotFound(text="There is no second run. Start the viewer with --against DIR.")
    ours, theirs = (run.metadata.server.tasksets for run in runs)
    # An evaluation loads no more tasks than it runs, so tasksets of different sizes may well share their first ones.
    same_size = (name for name in ours.keys() & theirs.keys() if ours[name].size == theirs[name].size)
    differ = [name for name in same_size if ours[name].fingerprint != theirs[name].fingerprint]
    return compare(runs[0].index, runs[1].index, query, differ)


def _find(runs: Runs, query: _RolloutQuery) -> tuple[Index, int]:
    index = runs[0].index
    if not len(rows := index.find(query.id)):
        reason = "has not been read yet" if index.loading else "is not in this run"
        raise web.HTTPNotFound(text=f"The rollout {query.id} {reason}.")
    return index, int(rows[0])


def _tokens(runs: Runs, query: _TokenQuery) -> tokens.TokenPage:
    index, row = _find(runs, query)
    (rollout,) = index.read(index.entries[[row]])
    if query.branch >= len(rollout.branches):
        raise web.HTTPNotFound(text=f"This rollout has no branch {query.branch}.")
    try:
        return tokens.token_page(rollout.branches[query.branch], query.at, runs[0].tokenizer)
    except msgspec.DecodeError as error:
        raise web.HTTPUnprocessableEntity(text=f"Branch {query.branch} is damaged: {error}") from None


def _api(
    runs: Runs, query_type: type[Q], answer: Callable[[Runs, Q], Struct]
) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        try:
            query = msgspec.convert(dict(request.query), query_type, strict=False)
            ordered = runs[::-1] if msgspec.convert(dict(request.query), _Side, strict=False).other else runs
        except msgspec.ValidationError as error:
            raise web.HTTPBadRequest(text=f"This link is not valid: {error}") from None
        try:
            body = await asyncio.to_thread(lambda: msgspec.json.encode(answer(ordered, query)))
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
