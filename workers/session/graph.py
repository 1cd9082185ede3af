"""A rollout's messages, each held once, as a tree."""

import copy
import json
from collections.abc import Iterator
from typing import Any

from envserver.protocol.output import Message
from envserver.workers.authoring.rollout import MessageTree

ROOT = -1


class MessageGraph:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.parents: list[int] = []
        self.forked = False
        self._children: dict[int, list[int]] = {}
        self._replies: set[int] = set()
        # The last conversation, as its sender spelt it, and where it ends. The next one usually starts with it.
        self._recent: list[Message] = []
        self._recent_ends = [ROOT]

    def add(self, messages: list[Message]) -> int:
        """Add the messages that are new, and return the node of the last."""
        if not self.messages:  # most rollouts make no other call
            for parent, message in enumerate(messages, ROOT):
                self._attach(message, parent)
            return len(messages) - 1
        if messages[: len(self._recent)] != self._recent:
            self._recent, self._recent_ends = [], [ROOT]
        for message in messages[len(self._recent) :]:
            # Two replies can read alike, and only what follows them tells which is meant: so all matches are kept.
            self._recent_ends = self._matches(message) or [self._attach(message, max(self._recent_ends))]
            stored = self.messages[self._recent_ends[0]]
            self._recent.append(stored if stored == message else _snapshot(message))
        return max(self._recent_ends)

    def add_reply(self, reply: Message, parent: int) -> int:
        node = self._attach(reply, parent)
        self._replies.add(node)
        return node

    def lineage(self, node: int) -> Iterator[int]:
        """Yield `node`, then its ancestors."""
        while node != ROOT:
            yield node
            node = self.parents[node]

    def conversation(self, node: int) -> list[Message]:
        """Return the messages from a first one to `node`."""
        return MessageTree(self.messages, self.parents).conversation(node)

    def media(self, node: int) -> list[Any]:
        """List the images and other non-text parts of the conversation that ends at `node`, in order."""
        contents = [self.messages[index].get("content") for index in self.lineage(node)]
        parts = [part for content in reversed(contents) if isinstance(content, list) for part in content]
        return [part for part in parts if isinstance(part, dict) and part.get("type") != "text"]

    def _matches(self, message: Message) -> list[int]:
        children = [child for end in self._recent_ends for child in self._children.get(end, ())]
        same = [child for child in children if self.messages[child] == message]
        return same or [child for child in children if self._is_reformatted(child, message)]

    def _is_reformatted(self, node: int, message: Message) -> bool:
        try:
            stored, given = _essence(self.messages[node]), _essence(message)
            return _echoes(stored, given) if node in self._replies else stored == given
        except (AttributeError, KeyError, TypeError, RecursionError):  # not in OpenAI's form
            return False

    def _attach(self, message: Message, parent: int) -> int:
        node = len(self.messages)
        self.messages.append(_snapshot(message))
        self.parents.append(parent)
        self.forked |= parent != node - 1
        self._children.setdefault(parent, []).append(node)
        return node


def _snapshot(value: Any) -> Any:
    """Copy a message, since a harness may edit its history in place. `deepcopy` is slower on plain data."""
    if type(value) is dict:
        return {name: item if type(item) is str else _snapshot(item) for name, item in value.items()}
    return [_snapshot(item) for item in value] if type(value) is list else copy.deepcopy(value)


def _essence(message: Message) -> Message:
    """Normalise a message: drop its empty fields, and make a lone text part plain text."""
    essence = dict(message)
    match message.get("content"):
        case [{"type": "text", "text": text}]:
            essence["content"] = text
    return {name: value for name, value in essence.items() if value}


def _echoes(reply: Message, echo: Message) -> bool:
    """Whether `echo` is `reply` as a client sends it back.

    Clients drop reasoning and call ids, trim text, add fields of their own, and serialise arguments again.
    """
    reasoning = echo.get("reasoning_content") or echo.get("reasoning")
    calls, echoed_calls = reply.get("tool_calls", ()), echo.get("tool_calls", ())
    return (
        echo["role"] == "assistant"
        and echo.get("content", "").strip() == reply.get("content", "").strip()
        and (not reasoning or reasoning.strip() == reply.get("reasoning_content", "").strip())
        and len(calls) == len(echoed_calls)
        and all(map(_same_call, calls, echoed_calls))
    )


def _same_call(call: dict[str, Any], echo: dict[str, Any]) -> bool:
    return bool(
        echo.get("id") in (None, "", call["id"])
        and echo["function"]["name"] == call["function"]["name"]
        and _arguments(echo) == _arguments(call)
    )


def _arguments(call: dict[str, Any]) -> Any:
    arguments = call["function"].get("arguments") or {}
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments
