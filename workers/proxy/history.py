"""Reads a request's messages, but not again those that the agent's last request began with."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw

from envserver.workers.proxy.conversation import Refusal

RequestT = TypeVar("RequestT")
ItemT = TypeVar("ItemT")
T = TypeVar("T")

_KNOWN = b'"%b"' % os.urandom(8).hex().encode()
"""Stands for the items that are cut out. It is random, so that no request can hold it."""
_COMMA = re.compile(rb"[ \t\r\n]*,[ \t\r\n]*")


@dataclass(frozen=True, slots=True)
class Shape(Generic[RequestT, ItemT]):
    """A dialect's request, whose `field` is a list of undecoded items."""

    request: msgspec.json.Decoder[RequestT]
    field: str
    item: msgspec.json.Decoder[Any]
    convert: Callable[[Any], ItemT]


class History:
    """The items of one agent's last request, as it spelt them and as they were read."""

    def __init__(self) -> None:
        self._shape: Shape[Any, Any] | None = None
        self._texts: list[bytes] = []
        self._items: list[Any] = []

    def read(self, body: bytes, shape: Shape[RequestT, ItemT]) -> tuple[RequestT, list[ItemT]]:
        """Return the request and its converted items. Later requests share those objects."""
        request, known = self._decode_new(body, shape) or (_decode(body, shape.request), 0)
        listed = getattr(request, shape.field)
        texts = [bytes(raw) for raw in listed[bool(known) :]] if isinstance(listed, list) else []
        items = self._items[:known]
        for text in texts:
            items.append(shape.convert(_decode(text, shape.item, f"$.{shape.field}[{len(items)}]")))
        self._shape, self._texts, self._items = shape, self._texts[:known] + texts, items
        return request, [*items]

    def _decode_new(self, body: bytes, shape: Shape[RequestT, Any]) -> tuple[RequestT, int] | None:
        """Decode the request without the known items that its list starts with, and count those."""
        if shape is not self._shape or not self._texts or (start := body.find(self._texts[0][:64])) < 0:
            return None
        known, at, end = 0, start, start
        for text in self._texts:
            if not body.startswith(text, at):
                break
            known, end = known + 1, at + len(text)
            if not (comma := _COMMA.match(body, end)):
                break
            at = comma.end()
        if not known:
            return None
        try:
            request = shape.request.decode(b"".join((body[:start], _KNOWN, body[end:])))
        except (ValueError, msgspec.DecodeError, RecursionError):
            return None
        listed: list[Raw] = getattr(request, shape.field)
        # Only the mark's place shows that the text was cut from this list, and not from some other part.
        return (request, known) if listed and listed[0] == Raw(_KNOWN) else None


def _decode(text: bytes, decoder: msgspec.json.Decoder[T], place: str = "$") -> T:
    try:
        try:
            return decoder.decode(text)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # agents cut a command's output in the middle of a surrogate pair
            return decoder.decode(json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace"))
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        problem, _, path = str(error).partition(" - at `$")
        where = f" - at `{place}{path or '`'}" if path or place != "$" else ""
        raise Refusal(f"malformed request: {problem}{where}") from None
