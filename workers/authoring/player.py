"""Lets a taskset's own solution reply in the model's place."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from envserver.protocol.output import Message
from envserver.workers.authoring.rollout import Rollout

Exchange = Callable[[Message], Awaitable[list[Message]]]
"""Gives the harness a reply, and returns the messages of its next call."""


class Player:
    """What `Taskset.solve` plays with. `solve` is stopped when the rollout ends, so its last `say` does not return."""

    def __init__(self, rollout: Rollout, messages: list[Message], exchange: Exchange | None = None) -> None:
        self.rollout = rollout
        self.messages = messages
        """What the model would read now."""
        self._exchange = exchange

    async def say(self, text: str) -> str:
        """Replies as the model would, and returns what the user says next."""
        return await self._send({"role": "assistant", "content": text})

    async def call(self, tool: str, arguments: Mapping[str, Any] | None = None) -> str:
        """Calls a tool as the model would, and returns the text of its result."""
        function = {"name": tool, "arguments": msgspec.json.encode(arguments or {}).decode()}
        call = {"id": f"call-{len(self.messages)}", "type": "function", "function": function}
        return await self._send({"role": "assistant", "content": "", "tool_calls": [call]})

    async def _send(self, reply: Message) -> str:
        assert self._exchange, "a Player comes from `envserver validate`"
        self.messages = await self._exchange(reply)
        last_reply = max((at for at, said in enumerate(self.messages) if said["role"] == "assistant"), default=-1)
        return "\n".join(text for said in self.messages[last_reply + 1 :] if (text := _text(said)))


def _text(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)
