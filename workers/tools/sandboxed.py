"""A toolset or a user in a runtime of its own: a new sandbox and a new server for every rollout."""

from __future__ import annotations

import asyncio
import re
import secrets
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import msgspec
import structlog

from envserver.workers import plugins
from envserver.workers.authoring.content import Result
from envserver.workers.authoring.decorators import has_teardown
from envserver.workers.authoring.rollout import Rollout, record_of
from envserver.workers.authoring.taskset import Task, Taskset
from envserver.workers.authoring.toolset import Hosted, Toolset
from envserver.workers.config import Choice
from envserver.workers.errors import ConfigError, RolloutFault, TasksetError, ToolServerError, provoked
from envserver.workers.inference.calls import ContextOverflow
from envserver.workers.inference.http import Http, HttpFailure
from envserver.workers.retries import RetryPolicy
from envserver.workers.runtimes.base import Runtime, Sandbox
from envserver.workers.runtimes.host_python import BASE_PYTHON
from envserver.workers.runtimes.pool import RuntimePool
from envserver.workers.runtimes.process import Process
from envserver.workers.serializable import to_serializable
from envserver.workers.tools import bundle, server
from envserver.workers.tools.hosts import Call, Closer, Host, Visit, has_setup_task
from envserver.workers.tools.methods import methods_of

log = structlog.get_logger()

_HOOKS = (server.SETUP_TASK, server.TEARDOWN)
_CODE = ".tool-server.zip"
_PYTHONS = (sys.executable, str(BASE_PYTHON), "python3")  # the first that the sandbox has
_FIRST_PYTHON = (
    'for python in "$1" "$2" "$3"; do command -v "$python" >/dev/null && break; done; shift 3; exec "$python" "$@"'
)
# Last on the path, so that what an image has installed wins.
_PROGRAM = "import sys; sys.path += sys.argv[1:]; from envserver.workers.tools.server import main; main()"
_LISTENING = re.compile(rf"^{server.LISTENING}(\d+)\n", re.MULTILINE)
_NO_LIMIT = 365 * 86400.0


class SandboxedHost(Host):
    _http: Http | None = None

    def __init__(
        self,
        cls: type[Hosted],
        taskset: Taskset[Any, Any],
        runtime: Choice,
        retries: RetryPolicy,
        timeout: float | None,
    ) -> None:
        self.name = cls.__name__
        self.timeout = timeout
        self.tools = [method.tool for method in methods_of(cls).values()]
        self._cls = cls
        self._sandbox = cls.sandbox or Sandbox()
        self._pool = RuntimePool(runtime.name, runtime.options, retries)
        self._pool.check(self._sandbox)
        config, task, state = taskset.config, plugins.type_argument(type(taskset), Task), taskset.state
        self._code = bundle.sources([cls, type(config), task, *([state] if state else [])])
        self._libraries = bundle.libraries()
        settings = config.model_dump_json(exclude={"tools", "user"}, exclude_unset=True, round_trip=True)
        state_class = _path(state) if state else None
        self._launch = server.Launch("", _path(cls), _path(type(config)), settings, _path(task), state_class)

    async def start(self) -> None:
        """Starts one server and stops it, so that one that cannot start is known before any rollout."""
        self._http = Http()
        await self._pool.start(self._sandbox)
        try:
            async with AsyncExitStack() as cleanup:
                await self._start_server(cleanup.push_async_callback)
        except RolloutFault as fault:
            raise ConfigError(str(fault)) from None

    async def open(self, visit: Visit) -> Call:
        running = await self._start_server(visit.on_close)
        if has_teardown(self._cls, Hosted):
            visit.on_teardown(partial(self._call_hook, running, server.TEARDOWN, visit))
        if has_setup_task(self._cls):
            await self._call_hook(running, server.SETUP_TASK, visit)
        lent = {tool.name: visit.rollout for tool in self.tools if tool.takes_rollout}
        return lambda name, arguments: running.call(name, arguments, self.timeout, lent.get(name))

    async def _call_hook(self, running: _Server, hook: str, visit: Visit) -> None:
        task = visit.task.model_dump_json(exclude=set(server.WITHHELD), round_trip=True)
        result = await running.call(hook, {"task": task}, None, visit.rollout)
        if result.is_error:
            raise ToolServerError(f"{self.name}.{hook}: {result.text}")

    async def close(self) -> None:
        await self._pool.close()
        if self._http:
            await self._http.close()

    async def _start_server(self, on_close: Callable[[Closer], object]) -> _Server:
        runtime = await self._pool.acquire(self._sandbox)
        on_close(partial(self._pool.release, runtime))
        await runtime.write(_CODE, self._code)
        path = [f"{runtime.workdir}/{_CODE}", await runtime.share(self._libraries)]
        launch = msgspec.structs.replace(self._launch, secret=secrets.token_hex(24))
        command = ["/bin/sh", "-c", _FIRST_PYTHON, "sh", *_PYTHONS, "-u", "-c", _PROGRAM, *path]
        process = await runtime.background(command, stdin=msgspec.json.encode(launch))
        port = await self._port_of(process)
        assert self._http
        return _Server(self._cls, runtime, process, await runtime.expose(port), launch.secret, self._http)

    async def _port_of(self, process: Process) -> int:
        limit = self._pool.config.start_timeout
        try:
            async with asyncio.timeout(limit):
                while not (listening := _LISTENING.search(str(process.stdout))):
                    if (code := await _exit_code(process, 0.02)) is not None:
                        raise ToolServerError(f"the server of {self.name} exited with code {code}{_log(process)}")
        except TimeoutError:
            raise ToolServerError(f"the server of {self.name} did not start in {limit:g} s{_log(process)}") from None
        return int(listening[1])


class _Server:
    def __init__(
        self, cls: type[Hosted], runtime: Runtime, process: Process, url: str, secret: str, http: Http
    ) -> None:
        self._http = http
        self._name = cls.__name__
        self._is_toolset = issubclass(cls, Toolset)
        self._gives_credit = cls.gives_credit
        self._runtime = runtime
        self._process = process
        self._url = url
        self._headers = {"Authorization": secret}

    async def call(
        self, name: str, arguments: dict[str, Any], timeout: float | None, rollout: Rollout | None
    ) -> Result:
        """Call a tool in the server. The caller enforces `timeout`; the server is told, so that it stops too."""
        try:
            request = server.Request(name, arguments, timeout, _view(rollout) if rollout else None)
            body = await self._http.send(self._url, request, self._headers, _NO_LIMIT)
            response = msgspec.json.decode(body, type=server.Response)
            if rollout and response.state is not None:
                server.load_state(rollout, response.state)
                rollout.info.update(response.info)
                self._take_credit(rollout, response.credits)
        except (HttpFailure, ContextOverflow, ValueError, TypeError, msgspec.DecodeError) as error:
            code = await _exit_code(self._process, 0.5)
            await self._runtime.rule_out_host(code or 0)
            what = f"failed: {error}" if code is None else f"exited with code {code}"
            # A tool may run the model's code, which can end the server. Only a provider's link can fail by itself.
            if self._is_toolset and name not in _HOOKS and (code is not None or not self._runtime.remote):
                log.warning("a tool server broke during a call", toolset=self._name, how=what + _log(self._process))
                return Result.error(f"the server of {name} has stopped working")
            problem = f"during {name}, the server of {self._name} {what}{_log(self._process)}"
            raise provoked(ToolServerError(problem)) from None
        await self._runtime.rule_out_host()
        if response.timed_out:
            raise TimeoutError
        return response.result

    def _take_credit(self, rollout: Rollout, credits: list[tuple[int, float]]) -> None:
        if credits and not self._gives_credit:
            log.warning("credit from a runtime of its own needs `gives_credit = True`", toolset=self._name)
            raise ValueError("it gave credit, which it may not")
        try:
            for turn, amount in credits:
                rollout.credit(amount, turn=turn)
        except TasksetError as error:  # the server would have refused it, so the reply is forged
            raise ValueError(str(error)) from None


def _view(rollout: Rollout) -> server.View:
    progress = rollout.turns, rollout.input_tokens, rollout.output_tokens, rollout.is_truncated
    return server.View(
        rollout.id,
        to_serializable(rollout.messages),
        rollout.reply,
        *progress,
        server.dump_state(rollout.state),
        to_serializable(msgspec.to_builtins(record_of(rollout), enc_hook=to_serializable)),
    )


async def _exit_code(process: Process, timeout: float) -> int | None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            return await process.wait()
    return None


def _log(process: Process) -> str:
    return f". Its log ends:\n{tail}" if (tail := process.tail()) else ". Its log is empty."


def _path(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"
