"""Messages of any shape as the few kinds of part that the page draws. What is not understood is shown as JSON."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from envserver.protocol.output import Message

_PREVIEW_CHARS = 200
_ONE_LINE_BYTES = 80
_DRAWN = ("role", "content", "reasoning", "reasoning_content", "tool_calls", "tool_call_id", "name")


class BubblePart(Struct, omit_defaults=True):
    kind: Literal["text", "reasoning", "image", "call", "data"]
    text: str = ""
    """For an image, its data: URL."""
    name: str = ""
    arguments: dict[str, str] | None = None
    """A call's, when they are a JSON object. Otherwise `text` has them as the model wrote them."""


class Bubble(Struct):
    role: str
    name: str
    """Its speaker's, or that of the tool whose result it is."""
    parts: list[BubblePart]


def bubbles(messages: list[Message]) -> list[Bubble]:
    tools: dict[str, str] = {}
    return [_bubble(message, tools) for message in messages]


def threads(parents: list[int] | None, count: int) -> list[list[int]]:
    """Returns each path from a first message to a last one, as indices, in the order in which the paths end."""
    if not parents or len(parents) != count or not all(-1 <= parent < own for own, parent in enumerate(parents)):
        return [list(range(count))]
    return [list(_lineage(parents, leaf))[::-1] for leaf in sorted(set(range(count)) - set(parents))]


def preview(messages: list[Message], role: str) -> str:
    """Returns the start of the last message in this role."""
    last = next((message for message in reversed(messages) if message.get("role") == role), {})
    parts = [part for part in _bubble(last, {}).parts if part.kind != "reasoning"]
    said = " ".join(part.text if part.kind == "text" else f"[{part.name or part.kind}]" for part in parts)
    return said.lstrip()[:_PREVIEW_CHARS]


def as_text(value: Any) -> str:
    """Formats a value as text on the server, since a browser would round integers past 53 bits."""
    if isinstance(value, str):
        return value
    encoded = msgspec.json.encode(value)
    return msgspec.json.format(encoded, indent=0 if len(encoded) <= _ONE_LINE_BYTES else 2).decode()


def _lineage(parents: list[int], node: int) -> Iterator[int]:
    while node >= 0:
        yield node
        node = parents[node]


def _bubble(message: Message, tools: dict[str, str]) -> Bubble:
    """Converts a message for display, and adds its calls' names to `tools`, by id, for the results that follow."""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    parts = [BubblePart("reasoning", as_text(reasoning))] if reasoning else []
    parts += map(_content, _listed(message.get("content")))
    parts += (_call(call, tools) for call in _listed(message.get("tool_calls")))
    parts += (
        BubblePart("data", as_text(value), name) for name, value in message.items() if value and name not in _DRAWN
    )
    speaker = message.get("name") or tools.get(as_text(message.get("tool_call_id", "")), "")
    return Bubble(as_text(message.get("role", "")), as_text(speaker), parts)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def _content(part: Any) -> BubblePart:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return BubblePart("text", text)
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return (
                BubblePart("image", url)
                if url.startswith("data:image/")
                else BubblePart("data", url, "image, not loaded")
            )
    return BubblePart("data", as_text(part))


def _call(call: Any, tools: dict[str, str]) -> BubblePart:
    match call:
        case {"function": {"name": str(name), "arguments": given}}:
            tools[as_text(call.get("id"))] = name
            try:
                arguments = msgspec.json.decode(as_text(given), type=dict[str, Any])
            except (ValueError, RecursionError):
                return BubblePart("call", as_text(given), name)
            return BubblePart("call", name=name, arguments={key: as_text(value) for key, value in arguments.items()})
    return BubblePart("data", as_text(call), "tool call")
