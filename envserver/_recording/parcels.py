"""What the broker and its recorder send each other: msgpack, each message after its length."""

import struct
from typing import Any

import msgspec
from msgspec import Struct

from envserver.protocol import messages as wire

LENGTH = struct.Struct("<Q")


class Order(Struct):
    """The first message to a recorder: where to save, and how much."""

    folder: str
    share: float
    max_bytes: int
    settings: dict[str, Any]


class Ending(Struct, array_like=True, gc=False):
    """A request, and the result or the failure that it ended in."""

    run: wire.Run
    request: bytes
    result: bytes | wire.Failed
    failed: bool
    in_share: bool


class Parcel(Struct):
    """The requests that have ended since the last parcel."""

    endings: list[Ending] = []
    dropped: dict[str, int] = {}
    """The rollouts that the broker has dropped since its last parcel, by cause."""
    server: wire.ServerInfo | None = None
    """Sent when it has changed."""


class Receipt(Struct):
    """Answers an order, and then each parcel."""

    saved: int = 0
    dropped: dict[str, int] = {}
    size: int = 0
    problem: str | None = None
    refused: bool = False
    """The folder cannot be used."""


def framed(message: Order | Parcel | Receipt) -> bytearray:
    frame = bytearray(LENGTH.size)
    msgspec.msgpack.Encoder().encode_into(message, frame, LENGTH.size)
    LENGTH.pack_into(frame, 0, len(frame) - LENGTH.size)
    return frame
