"""The program that runs one rollout's toolset or user in a runtime of its own.

The worker holds the state. It lends it to one call at a time, and checks what comes back.
"""

import asyncio
import hmac
import pkgutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import msgspec
from pydantic import BaseModel, create_model

from envserver.protocol.output import Message
from envserver.workers import user_code
from envserver.workers.authoring.content import Result
from envserver.workers.authoring.rollout import Record, Rollout, record_of, set_record
from envserver.workers.authoring.state import InvalidState, StateGuard
from envserver.workers.errors import HostError
from envserver.workers.serializable import to_serializable
from envserver.workers.tools.methods import methods_of

LISTENING = "envserver: listening on port "
SETUP_TASK, TEARDOWN = "setup_task", "teardown"
WITHHELD = ("answer", "info")
"""The task's fields that stay in the worker, since a tool may run the model's code."""


class Launch(msgspec.Struct):
    """Arrives on standard input. Classes are named as `module:Class`, and models are JSON."""

    secret: str
    placed_class: str
    config_class: str
    config: str
    task_class: str
    state_class: str | None


class View(msgspec.Struct):
    """The parts of a rollout that are lent to a call."""

    id: str
    messages: list[Message]
    reply: str
    turns: int
    input_tokens: int
    output_tokens: int
    is_truncated: bool
    state: str
    record: Record


class Request(msgspec.Struct):
    name: str
    arguments: dict[str, Any]
    timeout: float | None
    rollout: View | None


class Response(msgspec.Struct):
    result: Result
    state: str | None = None
    info: dict[str, Any] = {}
    timed_out: bool = False
    credits: list[tuple[int, float]] = []


def dump_state(state: Any) -> str:
    return (
        state.model_dump_json(round_trip=True) if isinstance(state, BaseModel) else msgspec.json.encode(state).decode()
    )


def load_state(rollout: Rollout, text: str) -> None:
    """Replace the state's values in place, since a toolset may have kept the object."""
    state = rollout.state
    if isinstance(state, BaseModel):
        vars(state).update(vars(state.model_validate_json(text, by_name=True)))
    else:
        values = msgspec.json.decode(text, type=dict)
        state.clear()
        state.update(values)


class _HostedObject:
    def __init__(self, launch: Launch) -> None:
        config = pkgutil.resolve_name(launch.config_class).model_validate_json(launch.config, by_name=True)
        self.instance = pkgutil.resolve_name(launch.placed_class)(config)
        self._methods = methods_of(type(self.instance))
        self._task_class = launch.task_class
        self._rollout: Rollout = Rollout(state=pkgutil.resolve_name(launch.state_class)() if launch.state_class else {})
        self._guard = StateGuard(self._rollout)

    async def answer(self, request: Request) -> Response:
        try:
            async with asyncio.timeout(request.timeout):
                if request.rollout is None:
                    return Response(await self._call(request))
                async with self._guard.update():
                    self._borrow(request.rollout)
                    had = len(request.rollout.record.credits)
                    result = await self._call(request)
        except TimeoutError:
            return Response(Result([]), timed_out=True)
        except (InvalidState, HostError) as refusal:  # what looks like the host from in here may be the model's doing
            return Response(Result.error(str(refusal)))
        rollout = self._rollout
        credits = record_of(rollout).credits[had:]
        return Response(result, dump_state(rollout.state), to_serializable(rollout.info), credits=credits)

    def _borrow(self, view: View) -> None:
        values = msgspec.structs.asdict(view)
        load_state(self._rollout, values.pop("state"))
        set_record(self._rollout, values.pop("record"))
        vars(self._rollout).update(values)

    async def _call(self, request: Request) -> Result:
        if request.name in self._methods:
            return await self._methods[request.name].call(self.instance, request.arguments, self._rollout)
        hook = self.instance.teardown if request.name == TEARDOWN else self.instance.setup_task
        await user_code.call(hook, self._task(request.arguments["task"]), self._rollout)
        return Result([])

    def _task(self, text: str) -> BaseModel:
        cls = pkgutil.resolve_name(self._task_class)
        optional: dict[str, Any] = dict.fromkeys(WITHHELD, (Any, None))
        lenient: type[BaseModel] = create_model(cls.__name__, __base__=cls, **optional)
        task = lenient.model_validate_json(text, by_name=True)
        for name in WITHHELD:
            del vars(task)[name]  # so that reading it fails, where None would give a wrong reward
        return task


async def _serve(launch: Launch) -> None:
    loop, hosted = asyncio.get_running_loop(), _HostedObject(launch)
    await user_code.call(hosted.instance.setup)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), launch.secret.encode()):
                return self.send_error(401)
            request = msgspec.json.decode(self.rfile.read(int(self.headers["Content-Length"])), type=Request)
            body = msgspec.json.encode(asyncio.run_coroutine_threadsafe(hosted.answer(request), loop).result())
            self.send_response_only(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            return None

    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"\n{LISTENING}{server.server_port}", flush=True)
    await asyncio.Event().wait()


def main() -> None:
    asyncio.run(_serve(msgspec.json.decode(sys.stdin.buffer.read(), type=Launch)))
