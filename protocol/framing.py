"""The ZMQ framing. An envelope is `[magic, header, *payloads]`, and its header is a list of messages."""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from envserver.protocol.errors import RequestError
from envserver.protocol.messages import MAX_NESTING, VERSION, WireMessage

M = TypeVar("M", bound=WireMessage)
Letter = tuple[M, bytes]
"""A message and its payload, which is empty for the kinds that have none."""

_NAME = b"envserver/"
MAGIC = _NAME + str(VERSION).encode()
_LETTERS_PER_ENVELOPE = 256

encode = msgspec.msgpack.Encoder().encode


def pack(letters: Sequence[Letter[Any]]) -> Iterator[list[bytes]]:
    for start in range(0, len(letters), _LETTERS_PER_ENVELOPE):
        batch = letters[start : start + _LETTERS_PER_ENVELOPE]
        payloads = [payload for message, payload in batch if message.has_payload]
        yield [MAGIC, encode([message for message, _ in batch]), *payloads]


class Unpacker(Generic[M]):
    def __init__(self, accepted: Any) -> None:
        """`accepted` is the union of the messages that may come this way."""
        self._decoder = msgspec.msgpack.Decoder(list[accepted])

    def __call__(self, frames: Sequence[bytes]) -> list[Letter[M]]:
        """Raises RequestError, and nothing else, for frames that are not a valid envelope."""
        if len(frames) < 2 or frames[0] != MAGIC:
            raise _wrong_magic(frames)
        messages = decode(self._decoder, frames[1], "header")
        carries = [message.has_payload for message in messages]
        if (wanted := carries.count(True)) != len(frames) - 2:
            raise RequestError("malformed", f"the header calls for {wanted} payload frames, not {len(frames) - 2}")
        payloads = iter(frames[2:])
        if wanted < len(messages):
            payloads = iter([next(payloads) if has_payload else b"" for has_payload in carries])
        return list(zip(messages, payloads, strict=True))


def decode(decoder: msgspec.msgpack.Decoder[Any], frame: bytes, what: str) -> Any:
    try:
        return decoder.decode(frame)
    except RecursionError:
        raise _too_deep(what) from None
    except (ValueError, TypeError, OverflowError) as error:
        raise RequestError("malformed", f"the {what} is malformed: {str(error)[:300]}") from None


def check_nesting(value: Any, what: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise _too_deep(what)


def _too_deep(what: str) -> RequestError:
    return RequestError("too_deep", f"the {what} is nested more than {MAX_NESTING} levels deep")


def _wrong_magic(frames: Sequence[bytes]) -> RequestError:
    if frames and frames[0].startswith(_NAME) and frames[0] != MAGIC:
        theirs = frames[0][len(_NAME) :][:20].decode(errors="replace")
        return RequestError("version", f"protocol version {theirs} met version {VERSION}; upgrade the older side")
    return RequestError("malformed", f"an envelope is the frame {MAGIC.decode()}, a header, then any payloads")
