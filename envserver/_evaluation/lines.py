"""Turns an output into a line of results.jsonl, and back. Both follow `RolloutOutput`'s fields, whatever they are."""

from array import array
from functools import cache
from typing import Any

import msgspec

from envserver.protocol.output import Branch, RolloutOutput
from envserver.workers.serializable import to_serializable

_ARRAYS = {"token_ids": "i", "loss_mask": "B", "logprobs": "f"}
"""The arrays that are saved as lists of numbers, with their type codes. Other binary fields are base64."""
_UNENCODABLE = (TypeError, ValueError, RecursionError)


def to_line(output: RolloutOutput, **beside: Any) -> bytes:
    """`beside` gives further keys, which are not part of the output."""
    row = _fields(output) | {"error": output.error, "branches": list(map(_unpacked, output.branches))} | beside
    try:
        return msgspec.json.encode(row) + b"\n"
    except _UNENCODABLE:  # msgpack carries more than JSON does, such as keys of any type
        return msgspec.json.encode({name: _encoded(value) for name, value in row.items()}) + b"\n"


def from_line(line: bytes) -> RolloutOutput:
    """Raises ValueError for a damaged line."""
    try:
        row = msgspec.json.decode(line, type=dict[str, Any])
        for branch in row.get("branches", ()):
            branch |= {name: array(code, branch[name]).tobytes() for name, code in _ARRAYS.items()}
        return msgspec.convert(row, RolloutOutput)
    except (TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(repr(error)) from None


@cache
def _names(kind: type[msgspec.Struct]) -> list[str]:
    return [field.encode_name for field in msgspec.structs.fields(kind)]


def _fields(struct: msgspec.Struct) -> dict[str, Any]:
    return dict(zip(_names(type(struct)), msgspec.structs.astuple(struct), strict=True))


def _unpacked(branch: Branch) -> dict[str, Any]:
    present = {name: value for name, value in _fields(branch).items() if value is not None}
    return present | {name: getattr(branch, name).tolist() for name in _ARRAYS}


def _encoded(value: Any) -> msgspec.Raw:
    try:
        return msgspec.Raw(msgspec.json.encode(value))
    except _UNENCODABLE:
        return msgspec.Raw(msgspec.json.encode(to_serializable(value)))
