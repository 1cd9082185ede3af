"""The recorder process. It saves the parcels on its input, and ends when that does."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

import msgspec

from envserver._recording.parcels import LENGTH, Order, Parcel, Receipt, framed
from envserver._recording.writer import Writer


def _frames() -> Iterator[bytes]:
    while len(header := sys.stdin.buffer.read(LENGTH.size)) == LENGTH.size:
        (length,) = LENGTH.unpack(header)
        if len(frame := sys.stdin.buffer.read(length)) == length:
            yield frame


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # a draining server still has results to save
        signal.signal(number, signal.SIG_IGN)
    frames = _frames()
    if not (first := next(frames, None)):
        return
    writer = Writer(msgspec.msgpack.decode(first, type=Order))
    _answer(writer.open())
    for frame in frames:
        _answer(writer.write(msgspec.msgpack.decode(frame, type=Parcel)))
    writer.close()


def _answer(receipt: Receipt) -> None:
    with contextlib.suppress(BrokenPipeError):  # the broker was killed, and what it sent is still worth saving
        os.write(sys.stdout.fileno(), framed(receipt))


if __name__ == "__main__":
    main()
