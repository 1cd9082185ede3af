"""Tells an agent program's own conversation from its side calls, such as for a title or by a sub-agent."""

from typing import Any, NamedTuple

from envserver.protocol.output import Message
from envserver.workers.session.trace import Trace


class _Standing(NamedTuple):
    """How much a conversation looks like the main one. A greater value looks more so."""

    offers_tools: bool
    quotes_prompt: bool


class MainConversation:
    """A program behind the proxy cannot mark a side call, so its messages have to show it."""

    def __init__(self, trace: Trace, prompt: str | list[Message] | None) -> None:
        self._trace = trace
        self._prompt = prompt
        self._replies: set[int] = set()
        self._openings: list[tuple[int, bool]] = []
        """The first request of each conversation that became the main one, and whether it offered tools."""

    def includes(self, node: int, offers_tools: bool) -> bool:
        """Whether a request that ends at `node` goes on with the main conversation, or takes its place.

        It takes its place if it looks no less like the main one, or if it has the same system prompt and as much right
        to tools, as a history that was summarised does.
        """
        if not self._openings or self._continues(node):
            return True
        opening, had_tools = self._openings[-1]
        system = self._system_prompt(node)
        if system and system == self._system_prompt(opening) and offers_tools >= had_tools:
            return True
        return self._standing(node, offers_tools) >= max(self._standing(*each) for each in self._openings)

    def follow(self, node: int, reply: int, offers_tools: bool) -> None:
        """Note that the main conversation went on with `reply`, to the request that ended at `node`."""
        if not self._openings or not self._continues(node):
            self._openings.append((node, offers_tools))
        self._replies.add(reply)

    def _continues(self, node: int) -> bool:
        turn = self._trace.continued(node)[0]
        return turn is not None and turn.message in self._replies

    def _system_prompt(self, node: int) -> Any:
        return next((m.get("content") for m in self._trace.graph.conversation(node) if m.get("role") == "system"), None)

    def _standing(self, node: int, offers_tools: bool) -> _Standing:
        prompt = self._prompt or ""
        asked = (prompt if isinstance(prompt, str) else _text(prompt[-1])).strip()
        return _Standing(offers_tools, any(asked in _text(message) for message in self._trace.graph.conversation(node)))


def _text(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content or "")
