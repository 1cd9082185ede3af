"""The default harness, which runs in the worker, and so needs no subprocess and no proxy."""

import asyncio
from typing import Any

from envserver.protocol.output import Message
from envserver.workers.authoring.content import Result
from envserver.workers.harnesses.base import ConfigT, Harness
from envserver.workers.harnesses.episode import Episode
from envserver.workers.inference.arguments import parse
from envserver.workers.inference.calls import Generation
from envserver.workers.tools.toolbox import Toolbox


class DefaultHarness(Harness[ConfigT]):
    """Talks to the model from inside the worker, and lets the taskset's tools and user answer it."""

    tool_access = "direct"
    supports_user = True

    async def run(self, episode: Episode) -> None:
        messages, tools = episode.messages, episode.tools
        while True:
            reply = await episode.session.complete(messages, tools.schemas if tools else None)
            if reply.finish_reason == "length":  # its last call may be half written
                return
            if tools and "tool_calls" in reply.message:
                answers = await _answer(tools, reply.message["tool_calls"])
            elif said := await episode.user_message():
                answers = [said]
            else:
                return
            messages = await self.next_prompt(episode, [*messages, reply.message, *answers], reply)

    async def next_prompt(self, episode: Episode, history: list[Message], reply: Generation) -> list[Message]:
        """Return what the model reads next. `history` ends with `reply` and the answers to it."""
        return history


async def _answer(tools: Toolbox, calls: list[dict[str, Any]]) -> list[Message]:
    running = [_call(tools, call["function"]) for call in calls]
    results = await asyncio.gather(*running) if len(running) > 1 else [await running[0]]  # spares a task
    answers: list[Message] = [
        {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": result.text}
        for call, result in zip(calls, results, strict=True)
    ]
    if images := [image.part() for result in results for image in result.images]:
        answers.append({"role": "user", "content": images})  # few chat templates show an image in a tool's result
    return answers


async def _call(tools: Toolbox, function: dict[str, str]) -> Result:
    try:
        arguments = parse(function["arguments"])
    except ValueError as error:
        return Result.error(f"the arguments are not a JSON object: {error}")
    return await tools.call(function["name"], arguments)
