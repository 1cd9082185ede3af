"""Any OpenEnv server. Its action schema is the model's tool, and its observations are the tool's results."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Sequence
from typing import Any, Self

import aiohttp
from pydantic import Field, PositiveFloat, model_validator

from envserver import Rollout, Runtime, Sandbox, TasksetError, ToolServerError
from envserver.tasksets._published.openenv_session import Disconnected, Session, WaitingLine
from envserver.tasksets._published.remote import HttpServerConfig, check_health, reaching
from envserver.tasksets._published.steps import (
    Crash,
    Message,
    Reply,
    SeededConfig,
    SeededTask,
    Step,
    Stepped,
    World,
    arguments_of,
    said,
    tool_result,
)
from envserver.tasksets._shared.on_demand import OnDemand

_ACT = "act"
_IMAGE_COMMAND = 'cd /app/env && exec uvicorn server.app:app --host 127.0.0.1 --port "$PORT"'
"""What the Dockerfile of `openenv init` runs, but for the address."""
_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
_BRIEFING = (
    "You act in an environment by calling tools. The first message is what you observe at the start, "
    "and each call returns what you observe next. A reply that calls no tool ends the episode."
)


class OpenEnvConfig(HttpServerConfig, SeededConfig):
    command: str | None = None
    """A shell command that starts a server on $PORT, in each rollout's own sandbox."""
    image: str | None = None
    """That sandbox's image. Without a command, it must have the layout that `openenv init` gives."""
    reset: dict[str, Any] = Field(default_factory=dict)
    """More arguments for `reset`, as a JSON object."""
    hidden: list[str] = Field(default_factory=list)
    """Fields of an observation that the model does not see."""
    session_wait: PositiveFloat = 3600
    """Seconds to wait for a full server, while it admits none of this worker's rollouts."""
    system_prompt: str | None = _BRIEFING
    """Sent before the first observation. An OpenEnv server has no prompt, so say here what the goal is."""

    @model_validator(mode="after")
    def _one_server(self) -> Self:
        if bool(self.url) == bool(self.command or self.image):
            raise ValueError("give either a url, or a command or an image")
        return self


class OpenEnvWorld(World):
    config: OpenEnvConfig
    _http: aiohttp.ClientSession
    _session: Session | None = None
    _runtime: Runtime | None = None

    def __init__(
        self, config: OpenEnvConfig, task: SeededTask, rollout: Rollout, line: WaitingLine, schema: Any
    ) -> None:
        super().__init__(config)
        self._task = task
        self._rollout = rollout
        self._line = line
        self._schema = schema
        self._url = config.url or ""
        self._http = config.session()
        self._uses_mcp = False

    async def open(self) -> None:
        if not self.config.url:
            await self._start_server()
        self._session = Session(self._http, self._url)
        await self._line.admit(self._session, self.config.step_timeout)

    async def reset(self) -> list[Message]:
        assert self._session
        answer = await self._session.ask("reset", {"seed": self._task.seed} | self._task.reset)
        if answer["type"] != "observation":
            raise TasksetError(f"the environment's reset failed: {_reason(answer['data'])}")
        self.tools = await self._mcp_tools() or [_action_tool(self._schema["action"])]
        return [said(self._shown(answer["data"].get("observation")))]

    async def step(self, reply: Reply) -> Step:
        results = []
        for call in () if reply.is_cut else reply.message.get("tool_calls", ()):  # a cut call may be half written
            try:
                action = self._action(call)
            except ValueError as error:
                results.append(tool_result(call, f"Error: {error}"))
                continue
            answer = await self._act(action)
            if answer["type"] == "error":
                results.append(tool_result(call, f"Error: {_reason(answer['data'])}"))
                continue
            self.earned += answer["data"].get("reward") or 0
            if answer["data"].get("done"):
                return Step(is_finished=True)
            results.append(tool_result(call, self._shown(answer["data"].get("observation"))))
        return Step(results)

    async def check_health(self) -> None:
        if self._runtime:  # the server is this rollout's alone, so only its sandbox can be to blame
            await self._runtime.run(["true"])
        else:
            await check_health(self._http, self._url)

    async def close(self) -> None:
        try:
            if self._session:
                await self._session.close()
        finally:
            await self._http.close()

    async def _start_server(self) -> None:
        self._runtime = runtime = await self._rollout.runtime()
        with socket.create_server(("127.0.0.1", 0)) as probe:  # some runtimes share the worker's ports
            port = probe.getsockname()[1]
        server = await runtime.background(self.config.command or _IMAGE_COMMAND, env={"PORT": str(port)})
        self._url = await runtime.expose(port)
        ended, answered = asyncio.create_task(server.wait()), asyncio.create_task(self._wait_for_schema())
        try:
            await asyncio.wait([ended, answered], timeout=self.config.step_timeout, return_when="FIRST_COMPLETED")
            if ended.done():
                raise ToolServerError(f"the server ended with code {ended.result()}: {server.tail()}")
            if not answered.done():
                raise ToolServerError(f"no server answered on $PORT in {self.config.step_timeout:g} s: {server.tail()}")
            self._schema = answered.result()
        finally:
            ended.cancel()
            answered.cancel()

    async def _wait_for_schema(self) -> Any:
        while True:
            with contextlib.suppress(ToolServerError), reaching(self._url):
                async with self._http.get(f"{self._url}/schema", raise_for_status=True) as response:
                    return await response.json()
            await asyncio.sleep(0.1)

    async def _mcp_tools(self) -> list[dict[str, Any]]:
        """List the tools of an environment whose action is a call of one of them."""
        assert self._session
        if self._schema["action"].get("title") not in _MCP_ACTIONS:
            return []
        answer = await self._session.ask("step", {"type": "list_tools"})
        tools = answer["data"].get("observation", {}).get("tools")
        if not tools:
            raise TasksetError(f"the environment lists no tools: {json.dumps(answer['data'])[:500]}")
        self._uses_mcp = True
        return [_tool(tool["name"], tool.get("description"), tool["input_schema"]) for tool in tools]

    def _action(self, call: dict[str, Any]) -> dict[str, Any]:
        name, names = call["function"]["name"], [tool["function"]["name"] for tool in self.tools or ()]
        if name not in names:
            raise ValueError(f"unknown tool {name[:100]!r}; choose from: {', '.join(names)}")
        arguments = arguments_of(call)
        if self._uses_mcp:
            return {"type": "call_tool", "tool_name": name, "arguments": arguments}
        arguments.pop("metadata", None)  # it is the trainer's, and some environments take settings from it
        return arguments

    async def _act(self, action: dict[str, Any]) -> Any:
        assert self._session
        try:
            answer = await self._session.ask("step", action)
        except Disconnected:
            if self._runtime is None:
                raise
            await self.check_health()
            raise Crash("the action ended the server's session") from None
        # A server sends this, and hangs up, when it cannot serialize its complaint about an action.
        if answer["type"] == "error" and answer["data"].get("code") == "SESSION_ERROR":
            raise Crash(_reason(answer["data"]))
        return answer

    def _shown(self, observation: Any) -> str:
        fields = {name: value for name, value in (observation or {}).items() if name not in self.config.hidden}
        if not fields.get("metadata"):
            fields.pop("metadata", None)
        if self._uses_mcp and (text := _mcp_text(fields)) is not None:
            return text
        return json.dumps(fields, ensure_ascii=False)


class OpenEnv(Stepped[SeededTask, OpenEnvConfig]):
    """Any OpenEnv server, by its URL, or by a command or an image that each rollout starts."""

    def __init__(self, config: OpenEnvConfig) -> None:
        super().__init__(config)
        self._line = WaitingLine(config.session_wait)
        self._schema = config.read_at_start("/schema") if config.url else None
        if not config.url:
            runtime = "docker" if config.image else self.runtime
            vars(self).update(sandbox=Sandbox(image=config.image), runtime=runtime)  # they depend on the options

    def load_tasks(self) -> Sequence[SeededTask]:
        config = self.config
        return OnDemand(
            config.size,
            lambda index: SeededTask(seed=config.seed + index, reset=config.reset, system_prompt=config.system_prompt),
            json.dumps([self._schema, config.command, config.image]),
        )

    def world(self, task: SeededTask, rollout: Rollout) -> World:
        return OpenEnvWorld(self.config, task, rollout, self._line, self._schema)


def _tool(name: str, description: str | None, parameters: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def _action_tool(schema: dict[str, Any]) -> dict[str, Any]:
    parameters = {key: value for key, value in schema.items() if key not in ("title", "description")}
    if "properties" in schema:
        parameters["properties"] = {name: field for name, field in schema["properties"].items() if name != "metadata"}
    return _tool(_ACT, schema.get("description", "Take one action."), parameters)


def _mcp_text(observation: dict[str, Any]) -> str | None:
    if isinstance(error := observation.get("error"), dict):
        if error.get("error_type") == "transport_error":
            raise ToolServerError(f"the environment cannot reach its tools: {error.get('message')}")
        return f"Error: {error.get('message')}"
    result = observation.get("result")
    parts = result.get("content") if isinstance(result, dict) else None
    if isinstance(parts, list) and all(isinstance(part, dict) and "text" in part for part in parts):
        return "\n".join(part["text"] for part in parts)
    return None


def _reason(error: dict[str, Any]) -> str:
    problems = (f"{'.'.join(map(str, each.get('loc', ())))}: {each.get('msg')}" for each in error.get("errors", ()))
    return "; ".join(problems) or str(error.get("message"))
