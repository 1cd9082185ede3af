"""Token ids between JSON and packed int32."""

import os
import struct
from typing import Annotated

import msgspec
from msgspec import Meta, Raw

from envserver.workers.errors import TokenError

Ids = list[Annotated[int, Meta(ge=0)]]
ABSENT = Raw()

_KNOWN = b'["%b"' % os.urandom(8).hex().encode()
"""Stands for the last prompt's ids, at the start of a list. It is random, so that no reply can hold it."""

_decode = msgspec.json.Decoder(Ids).decode


def pack_ids(ids: list[int]) -> bytes:
    try:
        return struct.pack(f"<{len(ids)}i", *ids)
    except struct.error:
        raise TokenError("a token id does not fit 32 bits") from None


def unpack_ids(ids: bytes | memoryview) -> list[int]:
    return memoryview(ids).cast("i").tolist()


class IdsText:
    """The last prompt, packed and as JSON. The next usually starts with it, so only its tail is converted."""

    __slots__ = ("_ids", "_text")

    def __init__(self) -> None:
        self._ids = self._text = b""

    def shorten(self, response: bytes, field: bytes = b"prompt_token_ids") -> bytes:
        """If that field of a reply starts with the last prompt's ids, puts a mark in their place, for `read` to find.

        Comparing them as bytes is many times quicker than any parser's pass over them. No text of the model's can pass
        for the field, since a quote inside a string is escaped.
        """
        known = memoryview(self._text)[:-1]  # less the closing bracket
        for key in (b'"%b":[' % field, b'"%b": [' % field) if self._ids else ():
            if (found := response.find(key)) >= 0:
                start = found + len(key) - 1
                end = start + len(known)
                if response.startswith(known, start) and response.startswith((b",", b"]"), end):
                    return b"".join((memoryview(response)[:start], _KNOWN, memoryview(response)[end:]))
        return response

    def read(self, raw: Raw) -> bytes:
        """No await may come between `shorten` and this."""
        text = bytes(raw)
        try:
            if not text.startswith(_KNOWN):
                self._ids, self._text = pack_ids(_decode(text)) if text not in (b"", b"null") else b"", text
            elif (tail := text[len(_KNOWN) :]) != b"]":
                self._ids += pack_ids(_decode(b"[" + tail[1:]))
                self._text = b"".join((memoryview(self._text)[:-1], tail))
        except msgspec.DecodeError as error:
            raise TokenError(f"the prompt's token ids are malformed: {error}") from None
        return self._ids

    def write(self, ids: bytes) -> Raw:
        if not self._ids or not ids.startswith(self._ids):
            self._text = msgspec.json.encode(unpack_ids(ids))
        elif tail := ids[len(self._ids) :]:
            self._text = b",".join((memoryview(self._text)[:-1], msgspec.json.encode(unpack_ids(tail))[1:]))
        self._ids = ids
        return Raw(self._text)
