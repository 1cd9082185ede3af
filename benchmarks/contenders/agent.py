"""An agent loop that runs in a worker and calls that worker's proxy over HTTP. envserver and `verifiers` share it."""

import functools
from collections.abc import Awaitable, Callable

import aiohttp
from pydantic_core import from_json, to_json

from benchmarks.workload import MODEL, TOOLS, page


@functools.cache
def _http() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)


async def converse(url: str, secret: str, prompt: str, run_code: Callable[[str], Awaitable[str]] | None) -> list[dict]:
    """Return the conversation. Without `run_code`, it offers no tools."""
    messages = [{"role": "user", "content": prompt}]
    body = {"model": MODEL, "messages": messages} | ({"tools": TOOLS} if run_code else {})
    headers = {"Authorization": f"Bearer {secret}", "Content-Type": "application/json"}
    while True:
        async with _http().post(f"{url}/chat/completions", data=to_json(body), headers=headers) as response:
            messages.append(reply := from_json(await response.read())["choices"][0]["message"])
        if not reply.get("tool_calls"):
            return messages
        for call in reply["tool_calls"]:
            arguments = from_json(call["function"]["arguments"])
            result = page(arguments["words"]) if "words" in arguments else await run_code(arguments["code"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
