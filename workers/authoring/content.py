"""A message's content: what a tool or a user gives back, and how it is joined and cut."""

import base64
import re
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from envserver.workers.serializable import to_serializable

Content = str | list[dict[str, Any]]
"""A message's `content`."""

SPECIAL_TOKEN = re.compile(r"<(?=[|\uff5c]|/?\w+>)|\[(?=/?[A-Z_]+\])")
"""The first character of text that a tokenizer may read as structure: <|im_end|>, </s>, [INST]."""

_MOST_IMAGE_BYTES = 16 << 20


@dataclass(frozen=True)
class Image:
    """A picture, as the bytes of its file. A tool or a user returns it alone, or in a list with text."""

    data: bytes
    media_type: str = "image/png"

    def part(self) -> dict[str, Any]:
        """Return the image as a part of a message's `content`, for a task's prompt."""
        url = f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}


@dataclass(frozen=True)
class Improvise:
    """Returned by `User.respond`: the user's model writes this turn, or ends the conversation."""

    instructions: str
    """Who the user is, and what they want. The policy never sees it."""


class Result(msgspec.Struct):
    """What a tool or a user returned, as text and images."""

    parts: list[str | Image]
    is_error: bool = False
    improvise: Improvise | None = None

    @classmethod
    def of(cls, value: Any) -> Self:
        """Convert what a user returned. A list is taken as the parts of one message."""
        if isinstance(value, Improvise):
            return cls([], improvise=value)
        values = value if isinstance(value, list | tuple) else [value]
        return cls([_part(item) for item in values if item is not None])

    @classmethod
    def from_tool(cls, value: Any) -> Self:
        """A tool may also return data, so a list with no image in it becomes JSON."""
        is_data = isinstance(value, list | tuple) and not any(isinstance(item, Image) for item in value)
        return cls([_part(value)]) if is_data else cls.of(value)

    @classmethod
    def error(cls, reason: str) -> Self:
        return cls([to_serializable(f"Error: {reason}")], is_error=True)

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]

    @property
    def content(self) -> Content:
        if not self.images:
            return self.text
        return [{"type": "text", "text": part} if isinstance(part, str) else part.part() for part in self.parts]

    def capped(self, characters: int) -> "Result":
        """Return a copy with the middle of its text cut out to fit `characters`, and its images after the text."""
        text, images = self.text, self.images
        if (excess := len(text) - characters) > 0:
            head = characters // 2
            text = f"{text[:head]}\n[{excess} characters left out]\n{text[head + excess :]}"
        if sum(len(image.data) for image in images) > _MOST_IMAGE_BYTES:
            text, images = f"{text}\n[images over {_MOST_IMAGE_BYTES >> 20} MiB left out]".lstrip(), []
        return Result([text, *images] if text else [*images], self.is_error)


def _part(value: Any) -> str | Image:
    if isinstance(value, Image):
        return value
    plain = to_serializable(value)
    return plain if isinstance(plain, str) else msgspec.json.encode(plain).decode()


def concatenate(first: Content, second: Content) -> Content:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return _as_parts(first) + _as_parts(second)


def _as_parts(content: Content) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
