"""Turns any value into data that both msgpack and JSON can hold."""

import dataclasses
import datetime
import decimal
import enum
import math
import os
import uuid
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel

_DEEPEST = 48


def to_serializable(value: Any, _ancestors: tuple[int, ...] = ()) -> Any:
    """Never raises: what has no plain form becomes text, and the values beside it are kept."""
    if value is None or (type(value) is str and value.isascii()):
        return value
    if id(value) in _ancestors:
        return "<cycle>"
    if len(_ancestors) > _DEEPEST:
        return "<nested too deeply>"
    try:
        return _convert(value, _ancestors)
    except Exception as error:
        return f"<unreadable {type(value).__name__}: {type(error).__name__}>"


def _convert(value: Any, ancestors: tuple[int, ...]) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, enum.Enum):
        return to_serializable(value.value, ancestors)
    if isinstance(value, str | bytes | bytearray | int | float):
        return _scalar(value)
    inside = (*ancestors, id(value))
    if hasattr(value, "tolist"):  # numpy, torch, array and memoryview
        return to_serializable(value.tolist(), inside)
    if (fields := _fields(value)) is not None:
        return {_key(key): to_serializable(item, inside) for key, item in fields.items()}
    if isinstance(value, Collection):
        items = [to_serializable(item, inside) for item in value]
        return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
    return _scalar(_as_text(value))


def _scalar(value: str | bytes | bytearray | float) -> str | float:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()  # lone surrogates
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else str(decimal.Decimal(value))  # str(int) has a size limit
    return float(value) if math.isfinite(value) else str(float(value))


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _key(key: Any) -> str:
    return str(to_serializable(key))


def _as_text(value: Any) -> str:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, BaseException):
        return f"{type(value).__name__}: {value}"
    if isinstance(value, os.PathLike | decimal.Decimal | uuid.UUID | datetime.timedelta):
        return str(value)
    # Without the address that default reprs carry, so that equal tasks look equal in every worker.
    return repr(value).replace(f" at {id(value):#x}", "")
