"""The loop of the `null` and `bash` harnesses, run in this process.

Theirs is a program that is installed from a package index, and started again for every turn of a conversation.
"""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import cache
from typing import Any

import aiohttp
from pydantic_core import from_json
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.errors import SandboxError
from verifiers.v1.harnesses.bash import harness as bash
from verifiers.v1.harnesses.null import harness as null
from verifiers.v1.harnesses.utils.compaction import bound_tool_message
from verifiers.v1.harnesses.utils.core import BASH_TOOL, EDIT_TOOL
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp
from verifiers.v1.runtimes import ProgramResult

from envserver._verifiers.v0_4.host.link import link

HARNESSES = (null.NullHarness, bash.BashHarness)
_GATE = "--tool-interception-url="


class _Refused(Exception):
    """Their interception server ended the run. It has recorded why."""


@cache
def http() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None))


class Chat:
    def __init__(self, runtime: Any, env: dict[str, str], secret: str, flags: Sequence[str]) -> None:
        self._runtime = runtime
        self._env = env
        self._headers = {"Authorization": f"Bearer {secret}"}
        self._gate = next((flag.removeprefix(_GATE) for flag in flags if flag.startswith(_GATE)), None)
        offered = {"bash": BASH_TOOL, "edit": EDIT_TOOL}
        self._local = {name: tool for name, tool in offered.items() if f"--{name}" in flags}

    async def run(self, url: str, model: str, messages: list[Any], servers: dict[str, Any]) -> None:
        async with AsyncExitStack() as stack:
            remote, self._routes, self._servers = await connect_mcp({"mcpServers": servers}, stack, set(self._local))
            tools = [*self._local.values(), *remote]
            while True:
                answer = await self._post(
                    url, {"model": model, "messages": messages} | ({"tools": tools} if tools else {})
                )
                messages.append(reply := answer["choices"][0]["message"])
                if not reply.get("tool_calls"):
                    return
                for call in reply["tool_calls"]:
                    messages.append(bound_tool_message(await self._answer(call)))

    async def _answer(self, call: dict[str, Any]) -> Any:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        try:
            arguments = from_json(arguments or "{}", allow_inf_nan=False)  # it takes only what MCP can pass on
            problem = None if isinstance(arguments, dict) else "they are not an object"
        except ValueError as error:
            problem = str(error)
        if self._gate:
            verdict = await self._post(self._gate, {"tool_call_id": call["id"], "name": name, "arguments": arguments})
            if verdict["action"] == "stop":
                raise _Refused(verdict["reason"])
            if verdict["action"] == "deny":
                return verdict["message"]
        content = f"error: invalid JSON in tool arguments ({problem})" if problem else await self._call(name, arguments)
        return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": content}

    async def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        if name in self._routes:
            return await call_mcp(self._servers, self._routes, name, arguments)
        if name not in self._local:
            return f"error: unknown tool {name!r}"
        needed = self._local[name]["function"]["parameters"]["required"]
        if not all(isinstance(arguments.get(argument), str) for argument in needed):
            return f"error: {name} needs these as strings: {', '.join(needed)}"
        if name == "edit":
            return await self._edit(*(arguments[argument] for argument in needed))
        result = await self._runtime.run(["bash", "-c", arguments["command"]], self._env)
        return result.stdout + result.stderr

    async def _edit(self, path: str, old: str, new: str) -> str:
        try:
            text = (await self._runtime.read(path)).decode()
            if not old or text.count(old) != 1:
                return f"error: old_str must appear exactly once in {path} (found {text.count(old)})"
            await self._runtime.write(path, text.replace(old, new).encode())
        except (SandboxError, OSError, ValueError) as error:
            return f"error: could not edit {path}: {error}"
        return f"Edited {path}"

    async def _post(self, url: str, body: dict[str, Any]) -> Any:
        async with http().post(url, json=body, headers=self._headers) as response:
            if response.status != 200:
                raise _Refused(await response.text())
            return await response.json()


async def _launch(
    _source: str,
    config: Any,
    context: Any,
    trace: Any,
    runtime: Any,
    endpoint: str,
    secret: str,
    mcp_urls: dict[str, str],
    system_prompt: str | None,
    prompt: Any,
    *,
    extra_args: Sequence[str] = (),
    **_: Any,
) -> Any:
    messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    messages += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt or ())
    servers = {name: {"url": url, "timeout": config.tool_timeout} for name, url in mcp_urls.items()}
    chat, playing = Chat(runtime, config.resolved_env, secret, extra_args), link.playing
    talking = asyncio.create_task(chat.run(f"{endpoint}/chat/completions", context.model, messages, servers))
    stopped = asyncio.create_task(playing.stopped.wait())
    try:
        with link.policy_time():
            await asyncio.wait([talking, stopped], return_when=asyncio.FIRST_COMPLETED)
    finally:
        stopped.cancel()
        talking.cancel()
        await asyncio.wait([talking])
    if talking.cancelled():
        trace.stop(playing.stop_reason)
    elif isinstance(talking.exception(), _Refused):
        return ProgramResult(1, "", str(talking.exception()))
    else:
        talking.result()
    return ProgramResult(0, "", "")


async def _install_nothing(self: Any, runtime: Any) -> None:
    pass


def install() -> None:
    null.launch_chat_program = bash.launch_chat_program = _launch
    for harness in HARNESSES:
        harness.setup = _install_nothing
