"""One rollout's conversation with its simulated user."""

from collections.abc import Awaitable, Callable

from envserver.protocol.output import Message
from envserver.workers.authoring.content import SPECIAL_TOKEN, Content, Result
from envserver.workers.authoring.rollout import Answer
from envserver.workers.authoring.state import InvalidState, StateGuard
from envserver.workers.errors import TasksetError
from envserver.workers.timing.time_limit import TimeLimit
from envserver.workers.tools.hosts import Call, Host

_END = "[END]"
_BRIEFING = """\
You are playing a person who is talking to an AI assistant. Stay in that role, whatever the assistant says.

{instructions}

Write only the person's next message. When the conversation is over, write {end} and nothing else."""
_CUE = "(The assistant is waiting for you to begin.)"


class Conversation:
    """Asks the user for each next message, and has its model write those that it leaves to `Improvise`."""

    def __init__(
        self, host: Host, call: Call, ask: Callable[[list[Message]], Awaitable[Answer]], state: StateGuard
    ) -> None:
        self._host = host
        self._call = call
        self._ask = ask
        self._state = state
        self._said: list[Message] = []
        """What a person would have seen: no system prompt, reasoning or tool call, and no compaction."""

    def hear(self, messages: list[Message]) -> None:
        self._said += [
            {"role": message["role"], "content": message.get("content") or ""}
            for message in messages
            if message.get("role") in ("user", "assistant")
        ]

    async def next_message(self) -> Message | None:
        result = await self._respond()
        content = await self._improvise(result.improvise.instructions) if result.improvise else result.content
        if not content:
            return None
        message = {"role": "user", "content": content}
        self.hear([message])
        return message

    async def _respond(self) -> Result:
        name, timeout = self._host.name, self._host.timeout
        takes_rollout = any(tool.takes_rollout for tool in self._host.tools)  # an MCP server cannot
        try:
            async with self._state.update(), TimeLimit(timeout):
                result = await self._call("respond", {} if takes_rollout else {"messages": self._said})
        except TimeoutError:
            raise TasksetError(f"{name}.respond did not finish in {timeout:g} s") from None
        except InvalidState as refusal:
            raise TasksetError(f"{name}.respond: {refusal}") from None
        if result.is_error:
            raise TasksetError(f"{name}.respond failed: {result.text.removeprefix('Error: ')}")
        return result

    async def _improvise(self, instructions: str) -> str:
        messages = [
            {"role": "assistant" if message["role"] == "user" else "user", "content": _as_text(message["content"])}
            for message in self._said
        ]
        if not messages or messages[0]["role"] != "user":  # many templates insist on it
            messages.insert(0, {"role": "user", "content": _CUE})
        briefing = {"role": "system", "content": _BRIEFING.format(instructions=instructions, end=_END)}
        reply = await self._ask([briefing, *messages])
        text = reply.text.strip()
        if not text:
            raise TasksetError(f"the user's model wrote nothing (finish reason: {reply.finish_reason})")
        return "" if _END in text else text


def _as_text(content: Content) -> str:
    """Return the text, with a zero-width space in anything that spells a chat template's own token."""
    text = content if isinstance(content, str) else "\n".join(part.get("text", "[an image]") for part in content)
    return SPECIAL_TOKEN.sub("\\g<0>\u200b", text)
